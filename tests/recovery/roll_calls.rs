//! A collective that times out names the members that had not joined it.

use std::time::Duration;

use matchwire::{ErrorKind, Op, Reduce};
use rustix::process::{Pid, Signal, getpid, kill_process};

use crate::harness::{executor::block_on, *};

const SOON: Duration = Duration::from_millis(20);

fn job(ranks: usize) -> Job {
    Job::of(ranks).set("grace", "60s")
}

on_every_provider! {
    the_absent_are_named_on_every_member_and_not_those_that_wait_for_them: job(6),
    a_posted_collective_goes_on_after_its_roll_call: job(3),
}

on_real_providers! {
    members_that_compute_are_told_apart_by_whether_they_have_joined: job(4),
}

in_processes! {
    a_stopped_member_is_named_and_the_rest_go_on_without_it: Job::of(3).set("grace", "2s"),
}

fn the_absent_are_named_on_every_member_and_not_those_that_wait_for_them(mut r: Rank) {
    r.ep.barrier(&r.world).unwrap();
    if [2, 5].contains(&r.rank) {
        return [0, 1, 3, 4].iter().for_each(|rank| r.progress_until(&format!("failed-{rank}")));
    }
    let op = Op::allreduce(&r.world, vec![1u64], Reduce::Sum);
    let (error, kind) = if r.rank == 1 {
        [0, 3, 4].iter().for_each(|rank| r.progress_until(&format!("joined-{rank}")));
        (r.ep.run_timeout(op, SOON).0.unwrap_err(), ErrorKind::TimedOut)
    } else {
        let id = r.ep.post(op).unwrap();
        r.stage.raise(&format!("joined-{}", r.rank));
        (r.ep.wait(id).unwrap().result().unwrap_err(), ErrorKind::GroupFailed)
    };
    assert_eq!((error.kind(), error.absent()), (kind, &[2, 5][..]), "{error}");
    assert!(error.to_string().contains("rank 2, rank 5 had not joined"), "{error}");
    r.stage.raise(&format!("failed-{}", r.rank));
    [0, 1, 3, 4].iter().for_each(|rank| r.progress_until(&format!("failed-{rank}")));
}

fn a_posted_collective_goes_on_after_its_roll_call(mut r: Rank) {
    if r.rank == 2 {
        r.progress_until("asked");
    }
    let id = r.ep.post(Op::barrier(&r.world)).unwrap();
    r.stage.raise(&format!("joined-{}", r.rank));
    if r.rank == 0 {
        r.progress_until("joined-1");
        assert_eq!(r.ep.absent_members(id).unwrap(), [2]);
        r.stage.raise("asked");
    }
    r.ep.wait(id).unwrap().result().unwrap();
}

fn members_that_compute_are_told_apart_by_whether_they_have_joined(mut r: Rank) {
    match r.rank {
        0 => {
            r.stage.await_flag("joined-1");
            r.stage.await_flag("joined-3");
            let handle = r.ep.into_handle().unwrap();
            let error = block_on(handle.run_timeout(Op::barrier(&r.world), SOON)).0.unwrap_err();
            assert_eq!(
                (error.kind(), error.absent(), error.peer()),
                (ErrorKind::TimedOut, &[2][..], Some(r.world.peer(2)))
            );
            return r.stage.raise("named");
        }
        2 => {}
        _ => _ = r.ep.post(Op::barrier(&r.world)).unwrap(),
    }
    r.stage.raise(&format!("joined-{}", r.rank));
    r.stage.await_flag("named");
}

fn a_stopped_member_is_named_and_the_rest_go_on_without_it(mut r: Rank) {
    let mut pids = [getpid().as_raw_pid(); 3];
    r.ep.allgather(&r.world, &mut pids).unwrap();
    r.barrier();
    r.stage.raise(&format!("ready-{}", r.rank));
    let sleeper = Pid::from_raw(pids[1]).unwrap();
    if r.rank == 1 {
        r.stage.await_flag("recovered");
        return assert_eq!(kind_of(r.ep.shrink(&r.world)), ErrorKind::Excluded);
    }
    r.stage.await_flag("ready-1");
    kill_process(sleeper, Signal::STOP).unwrap();
    r.stage.raise(&format!("stopped-{}", r.rank));
    r.stage.await_flag(&format!("stopped-{}", 2 - r.rank));
    let deadline = (r.rank == 0).then_some(Duration::from_millis(500));
    let error = r.ep.run_timeout(Op::barrier(&r.world), deadline).0.unwrap_err();
    assert_eq!(error.absent(), [1], "{error}");
    r.ep.disconnect(r.world.peer(1)).unwrap();
    let rest = r.ep.shrink(&r.world).unwrap();
    r.ep.barrier(&rest).unwrap();
    r.stage.raise("recovered");
    let _may_have_ended = kill_process(sleeper, Signal::CONT);
}
