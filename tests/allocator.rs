//! A program that has opted in to the global allocator, which is why this is a test program of its own.

use std::{os::unix::process::CommandExt, process::Command, sync::Mutex, time::Duration};

use matchwire::{Allocator, Builder, Endpoint, Match, Op, Peer, insight::Protocol};
use nix::libc;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

const LEN: usize = 1 << 20;
/// The tests measure and fork the whole process, so they take turns.
static TURN: Mutex<()> = Mutex::new(());

fn turn() -> impl Drop {
    TURN.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn pair() -> [(Endpoint, Peer); 2] {
    let [mut a, mut b] = [(); 2].map(|()| Builder::new().secret("allocator").open().unwrap());
    let (to_b, to_a) = (a.connect(&b.address()), b.connect(&a.address()));
    [(a, to_b), (b, to_a)]
}

#[test]
fn a_vector_from_before_init_is_copied_once_and_outlives_the_endpoints() {
    let _turn = turn();
    let source = Vec::from_iter((0..LEN).map(|at| (at % 251) as u8));
    let mut sink = vec![0u8; LEN];
    let [(mut a, to_b), (mut b, to_a)] = pair();
    std::thread::scope(|threads| {
        threads.spawn(|| a.send(to_b, 1, &source[5..]).unwrap());
        b.recv(Match::tag(1).from(to_a), &mut sink[5..]).unwrap();
    });
    assert_eq!(a.statistics().total().copied() + b.statistics().total().copied(), LEN as u64 - 5);
    drop((a, b));
    assert!(sink[5..] == source[5..] && sink[..5] == [0; 5]);
}

#[test]
fn a_posted_vector_is_filled_while_its_receiver_makes_no_progress() {
    let _turn = turn();
    let [(mut a, to_b), (mut b, to_a)] = pair();
    a.send(to_b, 0, "ready").unwrap();
    b.recv_vec::<u8>(Match::tag(0)).unwrap();
    let receive = b.post(Op::recv(Match::tag(1).from(to_a), vec![0u8; LEN])).unwrap();
    let send = a.post(Op::send(to_b, 1, vec![7u8; LEN])).unwrap();
    a.wait_timeout(send, Duration::from_secs(60)).unwrap().result().unwrap();
    assert!(b.wait(receive).unwrap().take_vec::<u8>().unwrap() == vec![7; LEN]);
}

#[test]
fn a_slice_that_must_be_back_by_a_deadline_is_not_exposed() {
    let _turn = turn();
    let [(mut a, to_b), (mut b, _)] = pair();
    std::thread::scope(|threads| {
        threads.spawn(|| {
            a.run_timeout(Op::send(to_b, 1, &vec![1u8; LEN]), Duration::from_secs(60)).0.unwrap()
        });
        b.recv_vec::<u8>(Match::tag(1)).unwrap();
    });
    assert_eq!(b.statistics().total().received(Protocol::Streamed).bytes, LEN as u64);
}

fn shared_mib() -> u64 {
    procfs::process::Process::myself().unwrap().status().unwrap().rssshmem.unwrap() >> 10
}

#[test]
fn pages_are_taken_when_touched_and_go_back_when_freed() {
    let _turn = turn();
    let before = shared_mib();
    let untouched = std::hint::black_box(vec![0u8; 1 << 30]);
    assert!(shared_mib() < before + 8);
    let touched = Vec::from_iter((0..200).map(|_| vec![1u8; LEN]));
    assert!(shared_mib() >= 200);
    drop((touched, untouched));
    assert!(shared_mib() <= before + 66);
}

#[test]
fn a_forked_child_and_its_parent_each_keep_their_own_bytes() {
    let _turn = turn();
    let mut bytes = std::hint::black_box(vec![1u8; LEN]);
    drop(std::hint::black_box(vec![9u8; 2 * LEN]));
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let mut status = -1;
    // SAFETY: the child only reads, allocates and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            std::io::Read::read_exact(&mut reader, &mut [0]).unwrap();
            let was_kept = bytes.iter().all(|&byte| byte == 1);
            bytes.fill(3);
            bytes.resize(2 * LEN, 3);
            libc::_exit(i32::from(!was_kept || bytes.iter().any(|&byte| byte != 3)));
        }
        bytes.fill(2);
        let later = vec![4u8; 2 * LEN];
        std::io::Write::write_all(&mut writer, &[0]).unwrap();
        libc::waitpid(child, &mut status, 0);
        assert!(later.iter().all(|&byte| byte == 4));
    }
    assert!(status == 0 && bytes.iter().all(|&byte| byte == 2));
}

#[test]
fn commands_run_whether_they_spawn_or_fork() {
    let _turn = turn();
    let long = "x".repeat(100_000);
    for forks in [false, true] {
        let mut command = Command::new("echo");
        if forks {
            // SAFETY: it does nothing.
            unsafe { command.pre_exec(|| Ok(())) };
        }
        assert!(command.arg(&long).output().unwrap().stdout.trim_ascii_end() == long.as_bytes());
    }
}

#[test]
fn allocations_are_zeroed_and_apart_and_keep_their_bytes_as_they_grow_and_shrink() {
    let _turn = turn();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut vectors = vec![Vec::new(); 8];
    for _ in 0..1000 {
        let (at, len) = (rng.usize(..vectors.len()), rng.usize(..200_000));
        if rng.bool() {
            vectors[at] = vec![0u8; len];
            assert!(vectors[at] == [0].repeat(len));
            vectors[at].fill(at as u8 + 1);
        }
        vectors[at].resize(len, at as u8 + 1);
        vectors[at].shrink_to_fit();
        for (at, vector) in vectors.iter().enumerate() {
            assert!(*vector == vec![at as u8 + 1; vector.len()]);
        }
    }
}
