//! Which types can cross threads. What must not is in `src/misuse.rs`.

use std::{fmt::Debug, time::Duration};

use matchwire::{action, buffer::*, insight::*, task::*, *};

fn shares<T: Send + Sync + Debug + 'static>() {}

fn moves<T: Send + Debug>() {}

fn spawns<F: Future + Send>(future: F) -> F {
    future
}

macro_rules! all {
    ($check:ident: $($type:ty),* $(,)?) => { $($check::<$type>();)* };
}

/// It passes by compiling.
#[test]
fn public_types_are_send_and_sync() {
    all!(shares: Address, Atomics, Buf, Builder, Channel, Claim, Completion, Count, CountUnit, Counter,
        Deadline, Envelope, Error, ErrorKind, Flush, Fresh, Group, Handle, Key, Layout, Level, LockMode,
        Match, OpId, Part, Peer, PeerEvent, Reduce<f64>, Reduction<f64>, Remote, Rights, Schedule<f64>,
        Segment, SegmentRange, SharedBuf, Sharing, Tag, Target, Undelivered, Statistics, Traffic,
        ProviderInfo, Driver, Messages<u8>, PeerEvents, Shaped<Buf>, Typed<f64, Buf>, Refused<Endpoint>,
        Op<action::Send, Vec<u8>>, Op<action::Put, Buf>, Prepared<action::Recv, Buf>,
        Agreement, Identity, Owner<Vec<u8>>, OwnerMut<Vec<u8>>, RawBuf, Window, WindowLock, PackedMessages);
    all!(moves: Endpoint, Run<'_, Buf>, Op<action::Collective, Vec<f64>>);
}

#[test]
fn a_handles_futures_are_send() {
    let handle = Builder::new().open().unwrap().into_handle().unwrap();
    let key =
        handle.grant(&handle.alloc_segment(8, Sharing::new()).unwrap(), .., Rights::ALL).unwrap();
    let (me, counter) = (handle.me(), handle.alloc_counter(CountUnit::Bytes));
    drop(spawns(async {
        let _ = (
            handle.dial("127.0.0.1:1").await,
            handle.attach(&key).await,
            handle.claim(Match::any()).await,
        );
        let _ = (handle.flush(Flush::All).await, handle.wait_count(counter, 1).await);
        let _ = handle.reclaim(handle.alloc_segment(8, Sharing::new()).unwrap()).await;
        let _ = handle.close(Duration::ZERO).await;
    }));
    let echo = spawns(async {
        handle.send(me, 1, vec![7u8]).await?;
        handle.timeout(Duration::from_secs(60), handle.recv_vec::<u8>(Match::any())).await?
    });
    assert_eq!(crate::harness::executor::block_on(echo).unwrap().0, [7]);
}
