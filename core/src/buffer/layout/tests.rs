//! Layouts against a naive listing of their bytes.

use proptest::prelude::*;

use super::*;

fn walked(layout: &Layout, from: usize, len: usize) -> Vec<usize> {
    let mut bytes = vec![];
    layout.0.walk(from, len, |run| {
        for start in (0..run.count).map(|n| run.start + n * run.stride) {
            bytes.extend(start..start + run.block_len);
        }
    });
    bytes
}

fn agrees(layout: &Layout, model: &[usize], (from, len): (usize, usize)) {
    assert_eq!(layout.len(), model.len());
    assert_eq!(layout.0.extent, model.iter().max().map_or(0, |last| last + 1));
    let from = from % (model.len() + 1);
    let len = len % (model.len() - from + 1);
    assert_eq!(walked(layout, from, len), model[from..from + len]);
    let distinct = model.iter().collect::<std::collections::HashSet<_>>().len();
    assert!(!layout.0.is_disjoint() || distinct == model.len());
}

proptest! {
    #[test]
    fn a_strided_walk_equals_nested_loops(
        start in 0..5usize, block in 0..4usize, cut: (usize, usize),
        dims in prop::collection::vec((0..4usize, 0..13usize), 0..5),
    ) {
        let mut model: Vec<usize> = (2 * start..2 * (start + block)).collect();
        for &(count, stride) in &dims {
            model = (0..count).flat_map(|n| model.iter().map(move |at| at + 2 * n * stride)).collect();
        }
        agrees(&Layout::strided::<u16>(start, block, &dims).unwrap(), &model, cut);
    }

    #[test]
    fn a_nested_walk_equals_shifted_copies(
        pieces in prop::collection::vec((0..9usize, 0..3usize), 0..3), cut: (usize, usize),
        levels in prop::collection::vec((0..4usize, -9..9isize, 0..5usize, any::<bool>()), 1..4),
    ) {
        let mut model: Vec<usize> = pieces.iter().flat_map(|&(at, len)| at..at + len).collect();
        let mut layout = Layout::pieces::<u8>(pieces.iter().map(|&(at, len)| at..at + len)).unwrap();
        for (count, stride, start, joins) in levels {
            let start = start + (-stride).max(0) as usize * count.saturating_sub(1);
            let origins = Vec::from_iter((0..count).map(|n| start.wrapping_add_signed(n as isize * stride)));
            model = origins.iter().flat_map(|origin| model.iter().map(move |at| origin + at)).collect();
            layout = match joins {
                true => Layout::joined::<u8>(origins.iter().map(|&origin| (origin, layout.clone()))).unwrap(),
                false => layout.repeated::<u8>(start, count, stride).unwrap(),
            };
        }
        agrees(&layout, &model, cut);
        let distinct = model.iter().collect::<std::collections::HashSet<_>>().len();
        assert_eq!(layout.0.is_disjoint(), distinct == model.len());
        for (from, &at) in model.iter().enumerate() {
            let (start, len) = layout.0.block_at(from);
            assert_eq!(model[from..from + len], Vec::from_iter(at..start + len));
            assert_eq!(start, at);
        }
    }

    #[test]
    fn a_walk_over_pieces_equals_their_concatenation(
        pieces in prop::collection::vec((0..30usize, 0..5usize), 0..8), cut: (usize, usize),
    ) {
        let model: Vec<usize> = pieces.iter().flat_map(|&(at, len)| 2 * at..2 * (at + len)).collect();
        let layout = Layout::pieces::<u16>(pieces.iter().map(|&(at, len)| at..at + len));
        agrees(&layout.unwrap(), &model, cut);
    }
}

#[test]
fn sizes_that_overflow_are_refused() {
    assert!(Layout::strided::<u64>(0, 1, &[(usize::MAX, 2)]).is_err());
    assert!(Layout::strided::<u8>(usize::MAX, 1, &[]).is_err());
    assert!(Layout::pieces::<u8>([0..usize::MAX, 0..2]).is_err());
    assert!(Layout::strided::<u8>(0, 1, &[(1, 1); 17]).is_err());
}
