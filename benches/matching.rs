//! What one match costs behind a queue of items that never match.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion};
use matchwire_core::matching::{MatchBits, Pattern, Posted, Unexpected};

const DEPTHS: [u32; 4] = [1, 100, 10_000, 100_000];

/// Bits that have nothing in common with those of another number.
fn scrambled(n: u64) -> u64 {
    (0..3).fold(n + 1, |bits, _| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn key(n: u64) -> MatchBits {
    MatchBits::new(0, 1, scrambled(n))
}

/// It takes `key(n)`, under one of some unrelated masks. The first ignores nothing.
fn pattern(n: u64, masks: u64) -> Pattern {
    let ignore = if n.is_multiple_of(masks) { 0 } else { scrambled(n % masks) };
    Pattern::new(0, Some(1), scrambled(n), ignore)
}

fn matching(criterion: &mut Criterion) {
    for masks in [1, 4, 32] {
        let mut group = criterion.benchmark_group(format!("{masks} masks"));
        for depth in DEPTHS {
            let mut live = u64::from(depth);
            let mut posted = Posted::default();
            (1..depth).for_each(|n| posted.push(n, pattern(n.into(), masks), false));
            group.bench_function(BenchmarkId::new("post, then arrive", depth), |bencher| {
                bencher.iter(|| {
                    live += 1;
                    posted.push(0, black_box(pattern(live, masks)), false);
                    // Now and then an idle entry matches by chance.
                    match posted.take_entry(black_box(key(live))).expect("it matches") {
                        entry if entry.id() == 0 => {}
                        entry => {
                            posted.remove(0);
                            posted.restore(entry);
                        }
                    }
                });
            });
            let mut unexpected = Unexpected::default();
            for n in 1..depth {
                unexpected.insert(n.into(), key(n.into()), ());
            }
            group.bench_function(BenchmarkId::new("arrive, then post", depth), |bencher| {
                bencher.iter(|| {
                    live += 1;
                    let id = unexpected.insert(live, black_box(key(live)), ());
                    assert!(unexpected.find(&pattern(live, masks)).is_some());
                    unexpected.remove(id);
                });
            });
        }
    }
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    matching(&mut criterion);
    criterion.final_summary();
}
