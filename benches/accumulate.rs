//! The layout walker and the accumulate kernels, on an endpoint's own segment.

use std::hint::black_box;

use criterion::{Criterion, Throughput};
use matchwire::{Complex64, Endpoint, Layout, Number, Reduce, Remote, Result, Rights, Sharing};

const BYTES: usize = 16 << 10;

/// Puts of the same bytes, so that only the walk differs.
fn walker(criterion: &mut Criterion, ep: &mut Endpoint, remote: Remote) -> Result<()> {
    let (source, words) = (vec![1u8; BYTES], BYTES / 8);
    let cube: Vec<_> =
        (0..8).map(|n| (2, 9 * 2usize.pow(n) + (n * n) as usize * 2usize.pow(n))).collect();
    let mut group = criterion.benchmark_group("walk");
    group.throughput(Throughput::Bytes(BYTES as u64));
    for (name, layout) in [
        ("contiguous", Layout::contiguous::<u64>(0..words)?),
        ("blocks of 8 B", Layout::strided::<u64>(0, 1, &[(words, 2)])?),
        ("blocks of 64 B", Layout::strided::<u64>(0, 8, &[(words / 8, 16)])?),
        ("blocks of 64 B in 8 dimensions", Layout::strided::<u64>(0, 8, &cube)?),
        ("pieces of 64 B", Layout::pieces::<u64>((0..words / 8).map(|n| 16 * n..16 * n + 8))?),
    ] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| ep.put(remote.at(0).layout(&layout), black_box(&source)).unwrap());
        });
    }
    Ok(())
}

fn kernel<T: Number>(
    criterion: &mut Criterion,
    ep: &mut Endpoint,
    remote: Remote,
    name: &str,
    value: T,
    reduce: Reduce<T>,
) {
    let source = vec![value; BYTES / size_of::<T>()];
    ep.put(remote.at(0), &source).unwrap();
    let mut group = criterion.benchmark_group("accumulate");
    group.throughput(Throughput::Bytes(BYTES as u64)).bench_function(name, |bencher| {
        bencher.iter(|| ep.accumulate(remote.at(0), black_box(&source), reduce).unwrap());
    });
}

fn main() -> Result<()> {
    let (mut criterion, mut ep) =
        (Criterion::default().configure_from_args(), matchwire::Builder::new().open()?);
    let segment = ep.alloc_segment(1 << 20, Sharing::new())?;
    let key = ep.grant(&segment, .., Rights::ALL)?;
    let (remote, ep, c) = (ep.attach(&key)?, &mut ep, &mut criterion);
    walker(c, ep, remote)?;
    let unit = Complex64 { re: 0.0, im: 1.0 };
    kernel(c, ep, remote, "u8 sum", 1u8, Reduce::Sum);
    kernel(c, ep, remote, "i32 max", 1i32, Reduce::Max);
    kernel(c, ep, remote, "u64 xor", 1u64, Reduce::Xor);
    kernel(c, ep, remote, "f32 min", 1f32, Reduce::Min);
    kernel(c, ep, remote, "f64 sum", 1f64, Reduce::Sum);
    kernel(c, ep, remote, "f64 scaled sum", 1f64, Reduce::ScaledSum(0.5));
    kernel(c, ep, remote, "complex f64 product", unit, Reduce::Product);
    criterion.final_summary();
    Ok(())
}
