//! Ranks that are given only `RANK`, `WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.

use std::net::TcpListener;

use matchwire::{Builder, ErrorKind};

use super::*;
use crate::harness::processes::matchwire;

fn describe<'a>(
    command: &'a mut Command,
    place: &str,
    rank: usize,
    size: usize,
) -> &'a mut Command {
    let (host, port) = place.split_once(':').unwrap();
    command.env("MASTER_ADDR", host).env("MASTER_PORT", port).env_remove("MATCHWIRE_SECRET");
    command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string())
}

fn start<const N: usize>(cast: &Cast, place: &str) -> [Running; N] {
    std::array::from_fn(|rank| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        Running::start(describe(cast.select(&mut command), place, rank, N))
    })
}

fn bench(place: &str, rank: usize, size: usize) -> Command {
    let mut command = matchwire();
    command.args(["bench", "barrier", "--duration", "1ms"]).env("MATCHWIRE_INTERFACE", "lo");
    describe(&mut command, place, rank, size);
    command
}

/// The addresses at which this process listens for TCP.
fn listeners() -> Vec<std::net::SocketAddr> {
    let me = procfs::process::Process::myself().unwrap();
    let files = Vec::from_iter(me.fd().unwrap().flatten().map(|file| file.target));
    let sockets = me.tcp().unwrap().into_iter().chain(me.tcp6().unwrap_or_default());
    let own = sockets.filter(|socket| {
        socket.state == procfs::net::TcpState::Listen
            && files.contains(&procfs::process::FDTarget::Socket(socket.inode))
    });
    own.map(|socket| socket.local_address).collect()
}

#[test]
fn jobs_at_neighbouring_ports_join_again_and_again_on_loopback_beside_their_stores() {
    let Some(cast) = Cast::new(|_| {
        for _ in 0..3 {
            let (mut ep, world) = matchwire::init().unwrap();
            assert!(listeners().iter().all(|address| address.ip().is_loopback()));
            greet_all(&mut ep, &world);
        }
    }) else {
        return;
    };
    let places = [own_place(), own_place()];
    let _stores = places.each_ref().map(|place| TcpListener::bind(place).unwrap());
    for running in places.map(|place| start::<3>(&cast, &place)).into_iter().flatten() {
        ends_with(running, 0, "");
    }
}

#[test]
fn a_name_needs_a_secret_unless_every_rank_is_on_this_machine() {
    let place = format!("node-{}.invalid:29500", std::process::id());
    ends_with(Running::start(&mut bench(&place, 0, 2)), 1, "set MATCHWIRE_SECRET");
    for running in
        [0, 1].map(|rank| Running::start(bench(&place, rank, 2).env("LOCAL_WORLD_SIZE", "2")))
    {
        ends_with(running, 0, "");
    }
}

#[test]
fn a_missing_rank_a_wrong_secret_and_bad_variables_are_named() {
    let place = own_place();
    let hurried =
        |rank, time| Running::start(bench(&place, rank, 3).env("MATCHWIRE_JOIN_TIMEOUT", time));
    ends_with(hurried(1, "100ms"), 1, "rank 0 did not join");
    for running in [hurried(0, "5s"), hurried(1, "1h")] {
        ends_with(running, 1, "rank 2 did not join");
    }
    let _root = Running::start(bench(&place, 0, 2).env("MATCHWIRE_SECRET", "one"));
    ends_with(
        Running::start(bench(&place, 1, 2).env("MATCHWIRE_SECRET", "two")),
        1,
        "MATCHWIRE_SECRET must be the same",
    );
    for (name, text) in
        [("RANK", "2"), ("WORLD_SIZE", "two"), ("MASTER_PORT", "70000"), ("MASTER_ADDR", "a b")]
    {
        ends_with(
            Running::start(bench(&own_place(), 0, 2).env(name, text)),
            1,
            &format!("{name} is "),
        );
    }
}

#[test]
fn a_launcher_with_pmi_wins() {
    let mut command = matchwire();
    command.args([
        "run",
        "-n",
        "2",
        env!("CARGO_BIN_EXE_matchwire"),
        "bench",
        "barrier",
        "--duration",
        "1ms",
    ]);
    ends_with(Running::start(describe(&mut command, &own_place(), 0, 8)), 0, "");
}

#[test]
fn a_scripts_programs_form_one_job_after_another() {
    let place = own_place();
    std::thread::scope(|threads| {
        for rank in 0..3 {
            let mut command = bench(&place, rank, 3);
            threads.spawn(move || {
                for _ in 0..3 {
                    ends_with(Running::start(&mut command), 0, "");
                }
            });
        }
    });
}

#[test]
fn after_rank_0_has_gone_ranks_still_meet_and_abort_and_a_new_opening_names_it() {
    let Some(cast) = Cast::new(|flags| {
        let (mut ep, world) = matchwire::init().unwrap();
        if world.rank() == 0 {
            return;
        }
        await_flag(flags, "gone");
        greet(&mut ep, &world, 3 - world.rank());
        let error = Builder::new().index(1).init().unwrap_err();
        assert!(
            error.kind() == ErrorKind::Launcher && error.to_string().contains("rank 0 has ended"),
            "{error}"
        );
        greet(&mut ep, &world, 3 - world.rank());
        if world.rank() == 1 {
            matchwire::abort(7);
        }
        await_flag(flags, "never");
    }) else {
        return;
    };
    let [root, others @ ..] = start::<3>(&cast, &own_place());
    ends_with(root, 0, "");
    cast.flags().raise("gone");
    for running in others {
        ends_with(running, 7, "the job with status 7");
    }
}

#[test]
fn a_rank_that_is_killed_fails_the_others_next_opening() {
    let Some(cast) = Cast::new(|flags| {
        let (_ep, world) = matchwire::init().unwrap();
        if world.rank() == 2 {
            flags.die();
        }
        let error = Builder::new().index(1).init().unwrap_err();
        assert!(error.to_string().contains("rank 2 has ended"), "{error}");
    }) else {
        return;
    };
    let [others @ .., _victim] = start::<3>(&cast, &own_place());
    for running in others {
        ends_with(running, 0, "");
    }
}
