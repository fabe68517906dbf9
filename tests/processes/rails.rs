//! Long transfers over both of the guest's devices, each of which is a subnet of its own here: a rank reaches the
//! other's `rxe0` from its own `rxe0`, and likewise `rxe1`.

use std::{process::Command, time::Duration};

use matchwire::{Op, Sharing};

use super::offload::{LEN, count, move_in_every_way};
use crate::harness::{
    devices::{can_run, is_guest},
    processes::Running,
    *,
};

fn run(name: &str, body: fn(Rank)) {
    if can_run(name, is_guest(), "the soft-RoCE guest") {
        let job = Job::of(2)
            .set("provider", "verbs")
            .set("device", "rxe0, rxe1")
            .set("register_from", "64k");
        processes::run(&format!("{}::{name}", module_path!()), job, body);
    }
}

/// The packets that a device has sent.
fn packets(device: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

/// Moves data until some of this rank's has taken the second rail.
fn await_rails(r: &mut Rank, remote: matchwire::Remote) {
    let before = count(r, "bytes_on_further_rails");
    for mark in 0..100 {
        move_in_every_way(r, remote, mark);
        let mut is_striped = [u8::from(count(r, "bytes_on_further_rails") > before)];
        r.ep.allreduce(&r.world, &mut is_striped, matchwire::Reduce::Min).unwrap();
        if is_striped == [1] {
            return;
        }
    }
    panic!("the second rail is not used");
}

#[test]
#[ignore = "it reads the devices' counters, so ci/test-rdma runs it alone"]
fn each_kind_of_transfer_is_striped_over_verbs() {
    run("each_kind_of_transfer_is_striped_over_verbs", |mut r| {
        let (_segment, remote) = r.neighbours(LEN, Sharing::new());
        await_rails(&mut r, remote);
        let (source, mut registered, mut sink) =
            (pattern(LEN, 1), r.registered(&pattern(LEN, 1)), vec![0u8; LEN]);
        for kind in 0..4 {
            r.barrier();
            let before = ["rxe0", "rxe1"].map(packets);
            for _ in 0..8 {
                match (kind, r.rank) {
                    (0, 0) => r.ep.send(r.other, 1, &source).unwrap(),
                    (1, 0) => r.ep.send(r.other, 1, &registered).unwrap(),
                    (0 | 1, _) => drop(r.ep.recv(r.from(1), &mut sink).unwrap()),
                    (2, 0) => r.ep.put(remote.at(0), &source).unwrap(),
                    (3, 0) => r.ep.get(remote.at(0), &mut registered).unwrap(),
                    _ => {}
                }
            }
            r.barrier();
            let [first, second] = [packets("rxe0") - before[0], packets("rxe1") - before[1]];
            assert!(first < 3 * second && second < 3 * first, "kind {kind}: {first} and {second}");
            assert!(if r.rank == 0 { registered[..] == source } else { sink == source });
        }
    });
}

/// A device carries traffic within itself past its interface, so it is cut off by taking its address.
fn set_second_rail(is_up: bool) {
    let verb = if is_up { "add" } else { "del" };
    let ended = Running::start(Command::new("/bin/ip").args([
        "address",
        verb,
        "10.77.0.2/24",
        "dev",
        "eth1",
    ]))
    .finish();
    assert!(ended.status.success(), "{ended:?}");
}

#[test]
#[ignore = "it changes the network, so ci/test-rdma runs it alone"]
fn a_rail_that_fails_loses_nothing_and_is_used_again_over_verbs() {
    run("a_rail_that_fails_loses_nothing_and_is_used_again_over_verbs", |mut r| {
        let (_segment, remote) = r.neighbours(LEN, Sharing::new());
        await_rails(&mut r, remote);
        let cut = (r.rank == 0).then(|| {
            std::thread::spawn(|| {
                std::thread::sleep(Duration::from_millis(50));
                set_second_rail(false);
            })
        });
        (0..3).for_each(|mark| move_in_every_way(&mut r, remote, mark));
        let mut moved = [count(&mut r, "transfers_on_failed_lanes")];
        r.ep.run(Op::allreduce(&r.world, &mut moved, matchwire::Reduce::Sum)).0.unwrap();
        if let Some(cut) = cut {
            cut.join().unwrap();
            set_second_rail(true);
        }
        assert!(moved[0] > 0);
        await_rails(&mut r, remote);
    });
}
