//! `Builder::init_with`, with threads for ranks.

use std::sync::{Barrier, Mutex};

use matchwire::{Builder, ErrorKind, Result};

use super::*;

type Allgather<'a> = &'a dyn Fn(&[u8]) -> Result<Vec<u8>, String>;

/// Runs three ranks, each with an allgather, and returns what each has returned.
fn ranks<T: Send>(body: impl Fn(usize, Allgather) -> T + Sync) -> [T; 3] {
    let pieces = Mutex::new(vec![Vec::new(); 3]);
    let barrier = Barrier::new(3);
    let run = |rank: usize| {
        body(rank, &|own| {
            pieces.lock().unwrap()[rank] = own.to_vec();
            barrier.wait();
            let all = pieces.lock().unwrap().clone();
            barrier.wait();
            assert!(all.iter().all(|piece| piece.len() == own.len()));
            Ok(all.concat())
        })
    };
    let run = &run;
    std::thread::scope(|threads| {
        [0, 1, 2].map(|rank| threads.spawn(move || run(rank))).map(|thread| thread.join().unwrap())
    })
}

fn builder() -> Builder {
    Builder::new().set("interface", "lo").set("provider", "auto")
}

#[test]
fn several_worlds_are_open_at_once_and_each_uses_the_network_only_if_it_must() {
    ranks(|rank, allgather| {
        let (mut near, near_world) = builder().init_with(rank, 3, allgather).unwrap();
        let apart = builder().set("node", rank);
        let (mut far, far_world) = apart.init_with(rank, 3, allgather).unwrap();
        for (ep, world, provider) in [(&mut near, near_world, "shm"), (&mut far, far_world, "tcp")]
        {
            assert_eq!((world.rank(), world.size()), (rank, 3));
            greet_all(ep, &world);
            assert_eq!(ep.provider(world.peer((rank + 1) % 3)), Some(provider));
            let address = ep.address();
            let route =
                matchwire_transport::wireup::Route::from_bytes(address.route().unwrap()).unwrap();
            assert_eq!(route.addresses().is_empty(), provider == "shm");
            allgather(&[0]).unwrap();
        }
    });
}

#[test]
fn ranks_that_disagree_or_cannot_open_fail_together() {
    type Attempt = fn(usize, Allgather) -> Result<(Endpoint, Group)>;
    let attempts: [(Attempt, &str); 4] = [
        (
            |rank, allgather| builder().init_with(rank, 3 + rank / 2, allgather),
            "rank 2 gave a size of 4",
        ),
        (|rank, allgather| builder().init_with(rank.min(1), 3, allgather), "rank 1 at place 2"),
        (|rank, allgather| builder().init_with(rank + 1, 3, allgather), "rank 1 at place 0"),
        (
            |rank, allgather| {
                builder().set("wait", ["auto", "?", "auto"][rank]).init_with(rank, 3, allgather)
            },
            "the setting wait",
        ),
    ];
    for (attempt, words) in attempts {
        for error in ranks(|rank, allgather| attempt(rank, allgather).unwrap_err()) {
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

#[test]
fn an_allgather_that_fails_panics_or_returns_a_wrong_length_does_no_harm() {
    for bad_call in 0..3 {
        let attempt = |misbehave: Allgather| {
            let mut calls = 0..;
            builder().init_with(0, 1, |own| {
                if calls.next() == Some(bad_call) { misbehave(own) } else { Ok(own.to_vec()) }
            })
        };
        let error = attempt(&|_| Err("no route".to_owned())).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Launcher && error.to_string().contains("no route"),
            "{error}"
        );
        let error = attempt(&|own| Ok(own[1..].to_vec())).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains("must return"),
            "{error}"
        );
        assert!(std::panic::catch_unwind(|| attempt(&|_| panic!("on purpose")).is_ok()).is_err());
    }
    assert!(builder().init_with(0, 1, |own| Ok::<_, String>(own.to_vec())).is_ok());
}
