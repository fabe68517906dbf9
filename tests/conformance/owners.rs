//! Buffers that programs already have, and what runtimes need of buffers.

use std::{
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use matchwire::{
    ErrorKind, Flush, Layout, Match, Op, Owner, OwnerMut, RawBuf, Reduce, Rights, Sharing,
    buffer::{OwnedBuffer, Packable, Packed, Sink, Source},
    internal::MAX_OPEN_SENDS,
};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::harness::*;

on_every_provider! {
    every_container_is_posted_and_comes_back_where_it_was: Job::of(2),
    an_owner_goes_from_one_transfer_to_the_next: Job::of(2).set("register_from", "4k"),
    a_prepared_array_is_sent_from_where_it_now_is: Job::of(2).set("register_from", "4k"),
    raw_memory_is_posted_and_prepared: Job::of(2),
    a_receive_into_an_owner_that_times_out_leaves_it_alone: Job::of(2).set("register_from", "4k"),
}

on_every_path! {
    callbacks_pack_and_unpack_messages_and_accesses: Job::of(2),
    nested_layouts_run_backwards_at_either_end: Job::of(2),
    a_read_only_file_is_shared_and_had_back: Job::of(2),
    queued_accesses_pass_the_limit: Job::of(2).set("max_pending", "4"),
    half_floats_are_accumulated: Job::of(2),
}

in_processes! {
    queued_sends_pass_the_limit_in_order: Job::of(2).set("eager_limit", "0"),
    an_owner_is_dropped_once_whatever_becomes_of_it: Job::of(1),
    memory_has_the_alignment_that_was_asked_for: Job::of(1),
}

fn swap<S, D>(r: &mut Rank, source: S, sink: D, len: usize)
where
    S: Source + OwnedBuffer + AsRef<[u8]>,
    D: Sink + OwnedBuffer + AsRef<[u8]>,
{
    let is_inline = size_of::<D>() == len;
    let place = sink.as_ref().as_ptr();
    let receive = r.ep.post(Op::recv(r.from(1), sink)).unwrap();
    let send = r.ep.post(Op::send(r.other, 1, source)).unwrap();
    let mut done = r.ep.wait(receive).unwrap();
    assert_eq!(done.result().unwrap().len(), len);
    assert!(done.take::<Vec<u16>>().is_none() && done.take::<String>().is_none());
    let sink = done.take::<D>().unwrap();
    assert!(sink.as_ref() == pattern(len, 1) && (is_inline || sink.as_ref().as_ptr() == place));
    r.ep.wait(send).unwrap().result().unwrap();
}

fn every_container_is_posted_and_comes_back_where_it_was(mut r: Rank) {
    for len in [SHORT, LONG] {
        let bytes = pattern(len, 1);
        swap(&mut r, Bytes::from(bytes.clone()), BytesMut::zeroed(len), len);
        swap(&mut r, Arc::<[u8]>::from(&bytes[..]), Box::<[u8]>::from(vec![0; len]), len);
        swap(&mut r, BytesMut::from(&bytes[..]), vec![0; len], len);
    }
    let array: [u8; SHORT] = pattern(SHORT, 1).try_into().unwrap();
    swap(&mut r, array, [0; SHORT], SHORT);
    let ids = [
        r.ep.post(Op::send(r.other, 2, "text")).unwrap(),
        r.ep.post(Op::send(r.other, 2, b"text")).unwrap(),
        r.ep.post(Op::send(
            r.other,
            2,
            Layout::contiguous::<u8>(1..5).unwrap().over(&b"-text"[..]),
        ))
        .unwrap(),
        r.ep.post(Op::send(r.other, 2, String::from("text"))).unwrap(),
    ];
    for id in ids {
        assert_eq!(r.ep.recv_vec::<u8>(r.from(2)).unwrap().0, b"text");
        r.ep.wait(id).unwrap().result().unwrap();
    }
}

/// Runs a send and a receive together, and returns their buffers.
fn both<S: Source, D: Sink>(r: &mut Rank, source: S, sink: D) -> (S::Returned, D::Returned) {
    let (send, receive) = (Op::send(r.other, 1, source), Op::recv(r.from(1), sink));
    let exchange = r.ep.scope(|s| {
        let tickets = (s.post(send)?, s.post(receive)?);
        let (sent, received) = (s.wait(tickets.0), s.wait(tickets.1));
        sent.0.and(received.0).map(|_| (sent.1, received.1))
    });
    exchange.unwrap()
}

fn an_owner_goes_from_one_transfer_to_the_next(mut r: Rank) {
    let mut source = OwnerMut::new(vec![0; LONG]);
    let mut sink = OwnerMut::new(vec![0; LONG]);
    for round in 0..4 {
        source.copy_from_slice(&pattern(LONG, round));
        (sink, source) = both(&mut r, source, sink);
        assert!(source[..] == pattern(LONG, round));
    }
    assert!(source.into_inner().unwrap() == pattern(LONG, 3));
    let (source, sink) = both(&mut r, Owner::new(pattern(LONG, 9)), sink);
    assert!(source.into_inner() == sink[..]);
}

fn a_prepared_array_is_sent_from_where_it_now_is(mut r: Rank) {
    const LEN: usize = 20_000;
    let mut send = r.ep.prepare(Op::send(r.other, 1, [7u8; LEN])).unwrap();
    let mut clutter = Vec::new();
    for _ in 0..4 {
        r.ep.start(&mut send).unwrap();
        assert!(r.ep.recv_vec::<u8>(r.from(1)).unwrap().0 == [7; LEN]);
        r.ep.finish(&mut send).unwrap();
        clutter.push(vec![9u8; LEN]);
    }
}

fn raw_memory_is_posted_and_prepared(mut r: Rank) {
    let mut source = vec![0u8; LONG];
    let mut sink = vec![0u8; LONG];
    let [from, to] = [&mut source, &mut sink].map(|bytes| bytes.as_mut_ptr());
    // SAFETY: the vectors outlive the operations, and are touched only between them.
    let [raw_source, raw_sink] = [from, to].map(|start| unsafe { RawBuf::new(start, LONG) });
    let mut receive = r.ep.prepare(Op::recv(r.from(1), raw_sink)).unwrap();
    for round in 0..3 {
        // SAFETY: no operation is under way.
        unsafe { from.copy_from(pattern(LONG, round).as_ptr(), LONG) };
        r.ep.start(&mut receive).unwrap();
        let send = r.ep.post(Op::send(r.other, 1, raw_source)).unwrap();
        r.ep.finish(&mut receive).unwrap();
        r.ep.wait(send).unwrap().result().unwrap();
        // SAFETY: as above.
        assert!(unsafe { std::slice::from_raw_parts(to, LONG) } == pattern(LONG, round));
    }
    let op = Op::allreduce(&r.world, raw_sink.typed::<u8>(), Reduce::Xor)
        .source_buffer(raw_source.typed());
    let id = r.ep.post(op).unwrap();
    r.ep.wait(id).unwrap().result().unwrap();
    drop(receive);
    assert!(sink.iter().all(|&byte| byte == 0));
}

fn a_receive_into_an_owner_that_times_out_leaves_it_alone(mut r: Rank) {
    let (_, mut sink) = both(&mut r, pattern(LONG, 1), OwnerMut::new(vec![0; LONG]));
    if r.rank == 1 {
        r.progress_until("timed-out");
        return r.ep.send(r.other, 1, pattern(LONG, 2)).unwrap();
    }
    let outcome;
    (outcome, sink) = r.ep.run_timeout(Op::recv(r.from(1), sink), Duration::from_millis(20));
    assert_eq!(kind_of(outcome), ErrorKind::TimedOut);
    r.stage.raise("timed-out");
    r.expect(r.from(1), LONG, 2);
    assert!(sink[..] == pattern(LONG, 1));
}

/// Travels with each byte inverted, and in the other order.
#[derive(Debug)]
struct Mirrored(Vec<u8>);

impl Packable for Mirrored {
    fn packed_len(&self) -> usize {
        self.0.len()
    }

    fn pack(&self, offset: usize, bytes: &mut [u8]) {
        bytes.iter_mut().zip(self.0.iter().rev().skip(offset)).for_each(|(to, from)| *to = !from);
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) {
        self.0.iter_mut().rev().skip(offset).zip(bytes).for_each(|(to, from)| *to = !from);
    }
}

fn callbacks_pack_and_unpack_messages_and_accesses(mut r: Rank) {
    let (_segment, remote) = r.neighbours(LONG, Sharing::new());
    let packed = |bytes| Packed::new(Mirrored(bytes));
    for len in [0, SHORT, 9000, LONG] {
        let bytes = pattern(len, 1);
        let mirrored = Vec::from_iter(bytes.iter().rev().map(|byte| !byte));
        assert!(both(&mut r, packed(bytes.clone()), vec![0u8; len]).1 == mirrored);
        assert!(both(&mut r, &bytes, packed(vec![0; len])).1.into_inner().0 == mirrored);
        let mut sink = packed(vec![0; len]);
        let me = r.ep.me();
        r.ep.send_recv(Op::send(me, 2, packed(bytes.clone())), Op::recv(Match::tag(2), &mut sink))
            .unwrap();
        assert!(sink.into_inner().0 == bytes);

        r.ep.put(remote.at(0), packed(bytes.clone())).unwrap();
        assert!(r.ep.run(Op::get(remote.at(0), vec![0u8; len])).1 == mirrored);
        let mut sink = packed(vec![0; len]);
        r.ep.get(remote.at(0), &mut sink).unwrap();
        assert!(sink.into_inner().0 == bytes);
    }
    r.barrier();
}

fn nested_layouts_run_backwards_at_either_end(mut r: Rank) {
    const ROWS: usize = 2000;
    let row = Layout::joined::<u64>([
        (0, Layout::strided::<u64>(0, 1, &[(2, 2)]).unwrap()),
        (5, Layout::contiguous::<u64>(0..2).unwrap()),
    ]);
    let layout = row.unwrap().repeated::<u64>(8 * (ROWS - 1), ROWS, -8).unwrap();
    let places =
        Vec::from_iter((0..ROWS as u64).rev().flat_map(|row| [0, 2, 5, 6].map(|at| 8 * row + at)));
    let grid = Vec::from_iter(0..8 * ROWS as u64);
    assert!(both(&mut r, layout.over(&grid), vec![0u64; 4 * ROWS]).1 == places);
    let scattered = both(&mut r, &places, layout.over(vec![0u64; 8 * ROWS])).1;
    assert!(
        scattered
            .iter()
            .enumerate()
            .all(|(at, &value)| value
                == if [0, 2, 5, 6].contains(&(at % 8)) { at as u64 } else { 0 })
    );

    let (segment, remote) = r.neighbours(64 * ROWS, Sharing::new());
    let even = Layout::strided::<u8>(0, 1, &[(1 << 40, 2)]).unwrap();
    let vast = Layout::joined::<u8>([(0, even.clone()), (1, even)]).unwrap();
    let copies = Layout::contiguous::<u8>(0..1).unwrap().repeated::<u8>(0, 2 << 40, 0).unwrap();
    assert_eq!(
        kind_of(r.ep.put(remote.at(0).layout(&vast), copies.over(&[0u8]))),
        ErrorKind::OutOfRange
    );
    r.ep.put(remote.at(0).layout(&layout), &places).unwrap();
    r.ep.accumulate(remote.at(0).layout(&layout), &places, Reduce::Sum).unwrap();
    r.barrier();
    assert!(
        contents(&segment)
            == bytemuck::cast_slice::<_, u8>(&Vec::from_iter(
                scattered.iter().map(|value| 2 * value)
            ))
    );

    let twice = layout.repeated::<u64>(0, 2, 2).unwrap();
    assert_eq!(
        kind_of(r.ep.recv(Match::any(), twice.over(&mut vec![0u64; 9 * ROWS]))),
        ErrorKind::InvalidInput
    );
    assert_eq!(kind_of(layout.repeated::<u64>(0, 2, -1)), ErrorKind::InvalidInput);
}

#[derive(Debug)]
struct MappedFile(usize, usize);

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: it is mapped, and nobody else has its file.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.0), self.1) }
    }
}

impl Drop for MappedFile {
    fn drop(&mut self) {
        // SAFETY: nothing refers to it any more.
        unsafe { munmap(std::ptr::with_exposed_provenance_mut(self.0), self.1) }.unwrap();
    }
}

fn a_read_only_file_is_shared_and_had_back(mut r: Rank) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&pattern(LONG, 1)).unwrap();
    // SAFETY: the mapping is new.
    let start =
        unsafe { mmap(std::ptr::null_mut(), LONG, ProtFlags::READ, MapFlags::SHARED, &file, 0) }
            .unwrap();
    let (owner, copy) =
        both(&mut r, Owner::new(MappedFile(start.expose_provenance(), LONG)), vec![0u8; LONG]);
    assert!(copy == pattern(LONG, 1));

    let segment = r.ep.share_read_only(owner.into_inner(), Sharing::new()).unwrap();
    assert_eq!(kind_of(r.ep.grant(&segment, .., Rights::ALL)), ErrorKind::Forbidden);
    assert_eq!(kind_of(segment.write(0, &[1u8])), ErrorKind::Forbidden);
    let whole = || segment.range(..).unwrap();
    assert_eq!(kind_of(r.ep.recv(Match::any(), whole())), ErrorKind::Forbidden);
    assert_eq!(kind_of(r.ep.recv(Match::any(), whole().typed::<u8>())), ErrorKind::Forbidden);
    assert!(both(&mut r, whole(), vec![0u8; LONG]).1 == copy);
    let key = r.ep.grant(&segment, .., Rights::READ).unwrap();
    let remote = r.swap_keys(&key);
    assert!(r.ep.run(Op::get(remote.at(0), vec![0u8; LONG])).1 == copy);
    r.barrier();
    let segment = r.ep.reclaim(segment).unwrap_err().into_inner();
    let segment = r.ep.reclaim_owned::<Vec<u8>>(segment).unwrap_err().into_inner();
    assert_eq!(r.ep.reclaim_owned::<MappedFile>(segment).unwrap().0, start.addr());
    r.barrier();
}

fn queued_accesses_pass_the_limit(mut r: Rank) {
    let (segment, remote) = r.neighbours(8, Sharing::new());
    let ids = Vec::from_iter((0..300).map(|_| {
        r.ep.post(Op::fetch_op(remote.at(0), 1u64, Reduce::Sum).ordered().queued()).unwrap()
    }));
    r.ep.flush(Flush::All).unwrap();
    for (count, id) in (0..).zip(ids) {
        assert_eq!(r.ep.wait(id).unwrap().result().unwrap().fetched::<u64>(), count);
    }
    r.barrier();
    assert_eq!(segment.load::<u64>(0).unwrap(), 300);
}

fn half_floats_are_accumulated(mut r: Rank) {
    use half::{bf16, f16};
    let (segment, remote) = r.neighbours(400, Sharing::new());
    for _ in 0..3 {
        r.ep.accumulate(remote.at(0), &[f16::from_f32(0.5); 100], Reduce::Sum).unwrap();
        r.ep.accumulate(remote.at(200), &[bf16::ONE; 100], Reduce::ScaledSum(bf16::from_f32(2.0)))
            .unwrap();
    }
    assert_eq!(
        kind_of(r.ep.accumulate(remote.at(0), &[1f32], Reduce::Average)),
        ErrorKind::InvalidInput
    );
    r.barrier();
    let bytes = contents(&segment);
    assert_eq!(bytemuck::pod_collect_to_vec::<_, f16>(&bytes[..200]), [f16::from_f32(1.5); 100]);
    assert_eq!(bytemuck::pod_collect_to_vec::<_, bf16>(&bytes[200..]), [bf16::from_f32(6.0); 100]);
}

fn queued_sends_pass_the_limit_in_order(mut r: Rank) {
    const COUNT: usize = MAX_OPEN_SENDS + 1000;
    if r.rank == 1 {
        r.progress_until("posted");
        return (0..COUNT)
            .for_each(|number| assert_eq!(r.ep.recv_vec::<usize>(r.from(1)).unwrap().0, [number]));
    }
    for number in 0..COUNT {
        r.ep.post(Op::send(r.other, 1, vec![number]).queued()).unwrap();
    }
    assert_eq!(
        r.ep.post(Op::send(r.other, 1, vec![0u8])).unwrap_err().error().kind(),
        ErrorKind::Limit
    );
    r.stage.raise("posted");
    (0..COUNT).for_each(|_| _ = r.ep.wait_next().unwrap().result().unwrap());
}

fn an_owner_is_dropped_once_whatever_becomes_of_it(mut r: Rank) {
    static DROPS: AtomicUsize = AtomicUsize::new(0);
    #[derive(Debug)]
    struct Noisy([u8; 8]);
    impl AsMut<[u8]> for Noisy {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Noisy {
        fn drop(&mut self) {
            DROPS.fetch_add(1, Ordering::SeqCst);
            panic!("a destructor of the program's");
        }
    }
    let owner = || OwnerMut::new(Noisy([0; 8]));
    drop(owner());
    let id = r.ep.post(Op::recv(Match::any(), owner())).unwrap();
    r.ep.cancel(id);
    assert!(r.ep.wait(id).unwrap().take::<OwnerMut<Vec<u8>>>().is_none());
    drop(r.ep.share_owned(Noisy([0; 8]), Sharing::new()).unwrap());
    r.ep.post(Op::recv(Match::any(), owner())).unwrap();
    drop(r.ep);
    assert_eq!(DROPS.load(Ordering::SeqCst), 4);
}

fn memory_has_the_alignment_that_was_asked_for(mut r: Rank) {
    for (len, alignment) in [0, 1, 5000, 3 << 20]
        .into_iter()
        .flat_map(|len| [1, 128, 8192, 1 << 24].map(|to| (len, to)))
    {
        let buf = r.ep.alloc_aligned(len, alignment).unwrap();
        assert!(
            buf.len() == len
                && buf.as_ptr().addr().is_multiple_of(alignment)
                && buf.iter().all(|&byte| byte == 0)
        );
        let segment = r.ep.alloc_segment_aligned(len, alignment, Sharing::new()).unwrap();
        assert!(segment.len() == len && segment.as_ptr().addr().is_multiple_of(alignment));
    }
    for alignment in [0, 3, 1 << 31] {
        assert_eq!(kind_of(r.ep.alloc_aligned(8, alignment)), ErrorKind::InvalidInput);
    }
}
