//! Both queues against two plain lists that are searched from the front.

use proptest::{prelude::*, sample::Index};

use super::*;

#[derive(Clone, Copy, Debug)]
struct Selector {
    channel: u32,
    source: Option<u32>,
    bits: u64,
    ignore: u64,
}

type Message = (u32, u32, u64);

impl Selector {
    fn takes(&self, &(channel, source, bits): &Message) -> bool {
        self.channel == channel
            && self.source.is_none_or(|wanted| wanted == source)
            && (self.bits ^ bits) & !self.ignore == 0
    }

    fn pattern(&self) -> Pattern {
        Pattern::new(self.channel, self.source, self.bits, self.ignore)
    }
}

#[derive(Clone, Debug)]
enum Step {
    Arrive(Message),
    Post(Selector, bool),
    Probe(Selector),
    CancelEntry(Index),
    CancelMessage(Index),
}

/// With 32 masks there are more than tables, and with few the queues grow deep.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    (prop_oneof![Just(1u64), Just(2), Just(16)], 1..8u32, 1..8u32).prop_flat_map(|(masks, arrivals, posts)| {
        let selector = (0..2u32, prop::option::of(0..3u32), 0..32u64, 0..masks)
            .prop_map(|(channel, source, bits, ignore)| Selector { channel, source, bits, ignore });
        let step = prop_oneof![
            arrivals => (0..2u32, 0..3u32, 0..32u64).prop_map(Step::Arrive),
            posts => (selector.clone(), prop::bool::weighted(0.05)).prop_map(|(s, p)| Step::Post(s, p)),
            1 => selector.prop_map(Step::Probe),
            1 => prop_oneof![any::<Index>().prop_map(Step::CancelEntry), any::<Index>().prop_map(Step::CancelMessage)],
        ];
        prop::collection::vec(step, 0..1200)
    })
}

proptest! {
    #[test]
    fn the_queues_agree_with_the_lists(steps in steps()) {
        let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
        let mut entries = Vec::<(u32, Selector, bool)>::new();
        let mut messages = Vec::<(u32, Message, usize)>::new();
        for (serial, step) in steps.into_iter().enumerate() {
            match step {
                Step::Arrive(message) => {
                    let key = Key::new(message.0, message.1, message.2);
                    let expected = entries.iter().position(|entry| entry.1.takes(&message));
                    if serial % 2 == 0 {
                        prop_assert_eq!(posted.wants(key), expected.is_some());
                    }
                    prop_assert_eq!(posted.take(key), expected.map(|at| entries[at].0));
                    match expected {
                        Some(at) if !entries[at].2 => drop(entries.remove(at)),
                        Some(_) => {}
                        None => messages.push((unexpected.push(key, serial), message, serial)),
                    }
                }
                Step::Post(selector, _) | Step::Probe(selector) => {
                    let expected = messages.iter().position(|message| selector.takes(&message.1));
                    prop_assert_eq!(unexpected.find(&selector.pattern()), expected.map(|at| messages[at].0));
                    let Step::Post(_, persistent) = step else { continue };
                    if let Some(at) = expected {
                        let (id, _, serial) = messages.remove(at);
                        prop_assert_eq!(unexpected.remove(id), serial);
                    } else {
                        let id = (0..).find(|id| entries.iter().all(|entry| entry.0 != *id)).unwrap();
                        posted.push(id, selector.pattern(), persistent);
                        entries.push((id, selector, persistent));
                    }
                }
                Step::CancelEntry(which) if !entries.is_empty() => {
                    posted.remove(entries.remove(which.index(entries.len())).0);
                }
                Step::CancelMessage(which) if !messages.is_empty() => {
                    let (id, _, serial) = messages.remove(which.index(messages.len()));
                    prop_assert_eq!(unexpected.remove(id), serial);
                }
                _ => {}
            }
            prop_assert_eq!(unexpected.oldest(), messages.first().map(|message| message.0));
        }
    }
}
