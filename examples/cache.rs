//! A paged cache on tokio, whose clients are killed and restarted throughout.
//!
//! A client sends its segment's key, and then asks for pages by message. The server writes them straight
//! into the slots that were named, and a notice follows the last byte. `cache N` runs a server and three
//! clients at a time, until it has killed N of them.

use std::{env, error::Error, process::Stdio, time::Duration};

use matchwire::{
    Builder, Fresh, Handle, Key, Layout, Match, Op, Peer, PeerEvent, Rights, SegmentRange, Sharing,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    task::JoinSet,
};

type Outcome<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const PAGE: usize = 4096;
const PAGES: usize = 1024;
/// The pages in a client's segment, and in one request.
const SLOTS: usize = 64;
const BATCH: usize = 8;

const HELLO: u64 = 1;
/// Pairs of a page and a slot. The header data comes back in the notice.
const FETCH: u64 = 2;
const FILLED: u64 = 3;

fn contents(page: usize) -> Vec<u8> {
    (0..PAGE).map(|at| (at * 31 + page * 7 + page / 256) as u8).collect()
}

/// Serves one client until it is lost, or asks for something impossible.
async fn attend(handle: &Handle, client: Peer, cache: SegmentRange) -> Outcome {
    let hello = Op::recv(Match::tag(HELLO).from(client), Fresh::<u8>::up_to_bytes(256));
    let (result, key) = handle.run(hello).await;
    let slots = handle.attach(&result.and(Key::from_bytes(&key))?).await?;
    let mut requests =
        handle.messages(Match::tag(FETCH).from(client), Fresh::<[u32; 2]>::up_to_bytes(8 * SLOTS));
    while let Some(request) = requests.recv().await {
        let (pairs, envelope) = request?;
        let side = |n: usize| {
            Layout::pieces::<[u8; PAGE]>(
                pairs.iter().map(|pair| pair[n] as usize..pair[n] as usize + 1),
            )
        };
        let put = Op::put(slots.at(0).layout(&side(1)?), side(0)?.over(cache.clone()));
        handle.run(put.notify(FILLED, envelope.data())).await.0?;
    }
    Ok(())
}

async fn serve(handle: Handle) -> Outcome {
    let cache = handle.alloc_segment(PAGES * PAGE, Sharing::new())?;
    (0..PAGES).try_for_each(|page| cache.write(page * PAGE, &contents(page)))?;
    let mut events = handle.peer_events();
    while let Some(event) = events.recv().await {
        if let PeerEvent::Joined(client) = event {
            let (handle, cache) = (handle.clone(), cache.range(..)?);
            tokio::spawn(async move {
                if let Err(why) = attend(&handle, client, cache).await {
                    println!("{why}");
                }
                // What a client had sent stays until it is received.
                let _ = handle.disconnect(client);
                while let Ok(Some(_discarded)) = handle.try_claim(Match::any().from(client)) {}
            });
        }
    }
    Ok(())
}

/// Fetches and checks pages until it is killed, and prints a line after each hundred requests.
async fn ask(builder: Builder, place: &str) -> Outcome {
    let handle = builder.open()?.into_handle()?;
    let (server, slots) =
        (handle.dial(place).await?, handle.alloc_segment(SLOTS * PAGE, Sharing::new())?);
    handle.send(server, HELLO, handle.grant(&slots, .., Rights::WRITE)?.to_bytes()).await?;
    let (mut found, mut order) = (vec![0; PAGE], Vec::from_iter(0..SLOTS as u32));
    for request in 1.. {
        fastrand::shuffle(&mut order);
        let pairs: Vec<_> =
            order[..BATCH].iter().map(|&slot| [fastrand::u32(..PAGES as u32), slot]).collect();
        let (sent, pairs) = handle.run(Op::send(server, FETCH, pairs).data(request)).await;
        let (_, notice) = sent.and(handle.recv_vec::<u8>(Match::tag(FILLED).from(server)).await)?;
        for [page, slot] in pairs {
            slots.read(slot as usize * PAGE, &mut found)?;
            assert!(notice.data() == request && found == contents(page as usize));
        }
        if request % 100 == 0 {
            println!("{request}");
        }
    }
    Ok(())
}

/// Starts a client, and kills it at some moment after it has been served for a while.
async fn one_life(place: String, secret: String) -> Outcome {
    let mut command = Command::new(env::current_exe()?);
    command
        .args(["client", &place])
        .env("CACHE_SECRET", secret)
        .stdout(Stdio::piped())
        .kill_on_drop(true);
    let mut child = command.spawn()?;
    let mut lines = BufReader::new(child.stdout.take().ok_or("it has no output")?).lines();
    lines.next_line().await?.ok_or("a client was never served")?;
    tokio::time::sleep(Duration::from_millis(fastrand::u64(..20))).await;
    child.start_kill()?;
    child.wait().await?.code().map_or(Ok(()), |_| Err("a client failed".into()))
}

#[tokio::main]
async fn main() -> Outcome {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let lives: usize = match &arguments[..] {
        [role, place] if role == "client" => {
            return ask(Builder::new().secret(env::var("CACHE_SECRET")?), place).await;
        }
        [lives] => lives.parse()?,
        _ => 30,
    };
    let secret = getrandom::u64()?.to_string() + &getrandom::u64()?.to_string();
    let handle = Builder::new().secret(&secret).listen("127.0.0.1:0").open()?.into_handle()?;
    let place = handle.listening().ok_or("it does not listen")?.to_string();
    let (server, mut clients) = (tokio::spawn(serve(handle.clone())), JoinSet::new());
    for _ in 0..lives {
        if clients.len() == 3 {
            clients.join_next().await.transpose()?.transpose()?;
        }
        clients.spawn(one_life(place.clone(), secret.clone()));
    }
    clients.join_all().await.into_iter().collect::<Outcome>()?;
    handle.close(Duration::from_secs(5)).await?;
    server.await??;
    println!("{lives} clients were killed, and every page that they had checked was right");
    Ok(())
}
