//! The kinds of memory that a message can leave and enter.

use matchwire::{Cells, ErrorKind, Fresh, Layout, Match, Op, Peer};

use crate::harness::*;

on_every_provider! {
    a_strided_source_lands_in_a_different_layout: Job::of(2),
    interleaved_columns_of_one_grid_are_sent_and_received_at_once: Job::of(3),
    a_borrowed_layout_selects_the_same_bytes: Job::of(2),
    a_borrowed_layout_is_kept_by_an_operation_that_outlasts_its_scope: Job::of(2),
    a_layout_that_does_not_fit_or_overlaps_is_refused: Job::of(1),
    a_fresh_buffer_has_the_length_and_type_asked_for: Job::of(2),
    a_frozen_buffer_feeds_many_sends_and_thaws: Job::of(3),
}

fn a_strided_source_lands_in_a_different_layout(mut r: Rank) {
    for (peer, rows) in [r.other, r.ep.me()].into_iter().flat_map(|peer| [(peer, 4), (peer, 3000)])
    {
        let grid: Vec<u32> = (0..rows as u32 * 10).collect();
        let from = Layout::strided::<u32>(1, 2, &[(3, 3), (rows, 10)]).unwrap();
        let into = Layout::pieces::<u32>((0..rows * 2).rev().map(|n| n * 4..n * 4 + 3)).unwrap();
        let recv =
            r.ep.post(Op::recv(Match::tag(1).from(peer), into.over(vec![0u32; rows * 8]))).unwrap();
        r.ep.send(peer, 1, from.over(&grid)).unwrap();
        let sink = r.ep.wait(recv).unwrap().take_vec::<u32>().unwrap();
        let sent = grid.iter().filter(|&n| [1, 2, 4, 5, 7, 8].contains(&(n % 10)));
        assert!(sink.chunks(4).rev().flat_map(|piece| &piece[..3]).eq(sent));
        assert!(sink.chunks(4).all(|piece| piece[3] == 0));
    }
}

fn interleaved_columns_of_one_grid_are_sent_and_received_at_once(mut r: Rank) {
    const ROWS: usize = 3000;
    let value = |rank: usize, at: usize| (rank * 1_000_000 + at) as f64;
    let mut grid: Vec<_> = (0..ROWS * 5).map(|at| value(r.rank, at)).collect();
    let column = |n| Layout::strided::<f64>(n, 1, &[(ROWS, 5)]).unwrap();
    let (left, right) = ((r.rank + 2) % 3, (r.rank + 1) % 3);
    let (cells, world) = (Cells::new(&mut grid), &r.world);
    r.ep.scope(|scope| {
        scope.post(Op::recv(Match::tag(1).from(world.peer(left)), column(0).over(cells)))?;
        scope.post(Op::recv(Match::tag(2).from(world.peer(right)), column(4).over(cells)))?;
        scope.post(Op::send(world.peer(right), 1, column(3).over(cells)))?;
        scope.post(Op::send(world.peer(left), 2, column(1).over(cells)))?;
        cells.iter().skip(2).step_by(5).for_each(|interior| interior.set(-1.0));
        Ok(())
    })
    .unwrap();
    for (at, row) in (0..).step_by(5).zip(grid.chunks(5)) {
        assert_eq!(
            row,
            [
                value(left, at + 3),
                value(r.rank, at + 1),
                -1.0,
                value(r.rank, at + 3),
                value(right, at + 1)
            ]
        );
    }
}

fn a_borrowed_layout_selects_the_same_bytes(mut r: Rank) {
    for rows in [1, 4, 3000] {
        let column = |n| Layout::strided::<usize>(n, 1, &[(rows, 3)]).unwrap();
        let (edge, halo) = (column(0), column(2));
        let mut grid = Vec::from_iter((0..3 * rows).map(|at| 2 * at + r.rank));
        let (cells, selector) = (Cells::new(&mut grid), r.from(1));
        r.ep.scope(|scope| {
            for (source, peer) in [(selector, r.other), (Match::any().from(Peer::NULL), Peer::NULL)]
            {
                scope.post(Op::recv(source, halo.over_ref(cells)))?;
                scope.post(Op::send(peer, 1, edge.over_ref(cells)))?;
            }
            Ok(())
        })
        .unwrap();
        for (at, row) in (0..).step_by(6).zip(grid.chunks(3)) {
            assert_eq!(row, [at + r.rank, at + 2 + r.rank, at + 1 - r.rank]);
        }
        let error = r.ep.send(r.other, 1, halo.over_ref(&grid[1..])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfRange);
    }
}

/// The receive owns its vector, and so may go on after its scope has failed and its layout has gone.
fn a_borrowed_layout_is_kept_by_an_operation_that_outlasts_its_scope(mut r: Rank) {
    const LEN: usize = 100_000;
    let (selector, sent) = (r.from(1), pattern(LEN, 3));
    if r.rank == 1 {
        return r.ep.send(r.other, 1, &sent).unwrap();
    }
    r.ep.probe(selector).unwrap();
    let every_other = Layout::strided::<u8>(0, 1, &[(LEN, 2)]).unwrap();
    let outcome = r.ep.scope_with_error(|scope| {
        scope.post(Op::recv(selector, every_other.over_ref(vec![0u8; 2 * LEN])))?;
        Err::<(), Box<dyn std::error::Error>>("the body fails".into())
    });
    assert!(outcome.is_err());
    drop(every_other);
    assert!(r.ep.recv_vec::<u8>(selector).unwrap().0 == sent);
}

fn a_layout_that_does_not_fit_or_overlaps_is_refused(mut r: Rank) {
    let overlapping = Layout::pieces::<u8>([0..4, 3..6]).unwrap();
    let error = r.ep.send(r.other, 1, overlapping.over(&[0u8; 5])).unwrap_err();
    assert!(error.to_string().contains("6 bytes, and this one has 5"), "{error}");
    let (result, sink) = r.ep.run(Op::recv(Match::any(), overlapping.over(vec![9u8; 6])));
    assert_eq!((kind_of(result), sink), (ErrorKind::InvalidInput, vec![9; 6]));
    r.ep.send(r.other, 1, overlapping.over(b"abcdef")).unwrap();
    assert_eq!(r.ep.recv_vec::<u8>(Match::any()).unwrap().0, b"abcddef");
}

fn a_fresh_buffer_has_the_length_and_type_asked_for(mut r: Rank) {
    r.ep.send(r.other, 1, &[1.5f64, 2.5]).unwrap();
    r.ep.send(r.other, 2, "abc").unwrap();
    r.ep.send(r.other, 3, &pattern(SHORT, 1)).unwrap();
    assert_eq!(r.ep.recv_vec::<f64>(r.from(1)).unwrap().0, [1.5, 2.5]);
    let (result, pairs) = r.ep.run(Op::recv(r.from(2), Fresh::<[u8; 2]>::new()));
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.envelope().unwrap().len()), (ErrorKind::Misaligned, 3));
    assert_eq!(pairs, [*b"ab", *b"c\0"]);
    r.ep.send(r.other, 4, &[1u64, 2]).unwrap();
    let (result, words) = r.ep.run(Op::recv(r.from(4), Fresh::<u64>::up_to_bytes(15)));
    assert_eq!((result.unwrap_err().lengths(), words), (Some((16, 8)), vec![1]));
    let (result, bytes) = r.ep.run(Op::recv(r.from(3), Fresh::<u8>::up_to_bytes(10)));
    assert_eq!(result.unwrap_err().lengths(), Some((SHORT, 10)));
    assert_eq!(bytes, pattern(SHORT, 1)[..10]);
}

fn a_frozen_buffer_feeds_many_sends_and_thaws(mut r: Rank) {
    let frozen = r.registered(&pattern(LONG, r.rank as u64)).freeze();
    for rank in 0..3 {
        r.ep.post(Op::send(r.world.peer(rank), 1, frozen.clone())).unwrap();
    }
    let frozen = frozen.thaw().unwrap_err();
    (0..3).for_each(|rank| _ = r.expect(Match::tag(1).from(r.world.peer(rank)), LONG, rank as u64));
    (0..3).for_each(|_| assert!(r.ep.wait_next().unwrap().take_shared().is_some()));
    assert_eq!(frozen.thaw().unwrap().len(), LONG);
}
