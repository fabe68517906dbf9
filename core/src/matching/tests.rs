//! Both queues against two plain lists that are searched from the front.

use proptest::{prelude::*, sample::Index};

use super::{trie::Trie, *};

#[derive(Clone, Copy, Debug)]
struct Selector {
    channel: u32,
    source: Option<u32>,
    bits: u64,
    ignore: u64,
}

#[derive(Clone, Copy, Debug)]
struct Label {
    channel: u32,
    source: u32,
    bits: u64,
}

impl Selector {
    fn takes(&self, label: &Label) -> bool {
        self.channel == label.channel
            && self.source.is_none_or(|wanted| wanted == label.source)
            && (self.bits ^ label.bits) & !self.ignore == 0
    }

    fn pattern(&self) -> Pattern {
        Pattern::new(self.channel, self.source, self.bits, self.ignore)
    }
}

impl Label {
    fn key(&self) -> MatchBits {
        MatchBits::new(self.channel, self.source, self.bits)
    }
}

#[derive(Clone, Debug)]
enum Step {
    Arrive(Label),
    Post { selector: Selector, is_persistent: bool },
    Probe(Selector),
    ProbeSource(u32),
    CancelEntry(Index),
    CancelMessage(Index),
    RestoreEntry(Index),
    ReturnMessage(Index),
}

const MAX_STEPS: usize = if cfg!(miri) { 200 } else { 1200 };

/// Many masks outnumber the tables, few masks make the queues deep, and few tags make equal patterns.
fn steps() -> impl Strategy<Value = Vec<Step>> {
    let masks = prop::sample::select(&[1u64, 2, 16, 256]);
    let tags = prop::sample::select(&[2u64, 32, 1024]);
    (masks, tags, 1..16u32, 1..16u32, 0..4u32).prop_flat_map(|(masks, tags, arrive, post, undo)| {
        // Turning the bits brings in both ends of the tag.
        let spread = |bits: u64| bits.rotate_right(3);
        let selector = (0..2u32, prop::option::of(0..3u32), 0..tags, 0..masks).prop_map(
            move |(channel, source, bits, ignore)| Selector {
                channel,
                source,
                bits: spread(bits),
                ignore: spread(ignore),
            },
        );
        let label = (0..2u32, 0..3u32, 0..tags).prop_map(move |(channel, source, bits)| Label {
            channel,
            source,
            bits: spread(bits),
        });
        let step = prop_oneof![
            2 * arrive => label.prop_map(Step::Arrive),
            2 * post => (selector.clone(), prop::bool::weighted(0.02))
                .prop_map(|(selector, is_persistent)| Step::Post { selector, is_persistent }),
            3 => selector.prop_map(Step::Probe),
            1 => (0..4u32).prop_map(Step::ProbeSource),
            2 => any::<Index>().prop_map(Step::CancelEntry),
            2 => any::<Index>().prop_map(Step::CancelMessage),
            2 * undo => any::<Index>().prop_map(Step::RestoreEntry),
            2 * undo => any::<Index>().prop_map(Step::ReturnMessage),
        ];
        prop::collection::vec(step, 0..MAX_STEPS)
    })
}

/// In the model, the age of a receive or a message is the number of the step that made it.
#[derive(Clone, Copy)]
struct Receive {
    age: u64,
    id: u32,
    selector: Selector,
    is_persistent: bool,
}

#[derive(Clone, Copy)]
struct Message {
    age: u64,
    label: Label,
}

#[derive(Default)]
struct Model {
    posted: Posted,
    unexpected: Unexpected<u64>,
    receives: Vec<Receive>,
    messages: Vec<(u32, Message)>,
    /// What has matched, and can be put back.
    used_receives: Vec<(Entry, Receive)>,
    used_messages: Vec<Message>,
    free_ids: Vec<u32>,
    next_id: u32,
}

impl Model {
    fn step(&mut self, age: u64, step: Step) {
        match step {
            Step::Arrive(label) => self.arrive(Message { age, label }),
            Step::Post { selector, is_persistent } => {
                let id = self.free_ids.pop().unwrap_or(self.next_id);
                self.next_id = self.next_id.max(id + 1);
                self.post(Receive { age, id, selector, is_persistent });
            }
            Step::Probe(selector) => _ = self.find(selector.pattern(), |m| selector.takes(m)),
            Step::ProbeSource(source) => {
                self.find(Pattern::of_source(source), |label| label.source == source);
            }
            Step::CancelEntry(which) if !self.receives.is_empty() => {
                let Receive { id, selector, .. } =
                    self.receives.remove(which.index(self.receives.len()));
                assert_eq!(self.posted.pattern_of(id), Some(selector.pattern()));
                self.posted.remove(id);
                self.free_ids.push(id);
            }
            Step::CancelMessage(which) if !self.messages.is_empty() => {
                self.take_message(which.index(self.messages.len()));
            }
            Step::RestoreEntry(which) if !self.used_receives.is_empty() => {
                let used = which.index(self.used_receives.len());
                let (entry, receive) = self.used_receives.swap_remove(used);
                self.posted.restore(entry);
                let place = self.receives.partition_point(|other| other.age < receive.age);
                self.receives.insert(place, receive);
            }
            Step::ReturnMessage(which) if !self.used_messages.is_empty() => {
                let message = self.used_messages.swap_remove(which.index(self.used_messages.len()));
                self.keep(message);
            }
            _ => {}
        }
        assert_eq!(self.unexpected.oldest(), self.messages.first().map(|&(id, _)| id));
        assert_eq!(self.unexpected.len, self.messages.len());
        if age.is_multiple_of(16) {
            assert!(self.unexpected.iter().eq(self.messages.iter().map(|(_, m)| &m.age)));
        }
    }

    fn arrive(&mut self, message: Message) {
        let key = message.label.key();
        let expected = self.receives.iter().position(|r| r.selector.takes(&message.label));
        if message.age.is_multiple_of(2) {
            assert_eq!(self.posted.has_match(key), expected.is_some());
        }
        let entry = self.posted.take_entry(key);
        assert_eq!(entry.map(|entry| entry.id()), expected.map(|at| self.receives[at].id));
        let Some((entry, at)) = entry.zip(expected) else { return self.keep(message) };
        assert!(entry.matches(key));
        assert_eq!(entry.is_persistent(), self.receives[at].is_persistent);
        if !entry.is_persistent() {
            self.used_receives.push((entry, self.receives.remove(at)));
        }
        self.used_messages.push(message);
    }

    fn post(&mut self, receive: Receive) {
        let pattern = receive.selector.pattern();
        if let Some(at) = self.find(pattern, |label| receive.selector.takes(label)) {
            self.take_message(at);
            let entry = self.posted.new_entry(receive.id, pattern);
            self.used_receives.push((entry, Receive { is_persistent: false, ..receive }));
        } else {
            self.posted.push(receive.id, pattern, receive.is_persistent);
            self.receives.push(receive);
        }
    }

    fn find(&mut self, pattern: Pattern, takes: impl Fn(&Label) -> bool) -> Option<usize> {
        let expected = self.messages.iter().position(|(_, message)| takes(&message.label));
        assert_eq!(self.unexpected.find(&pattern), expected.map(|at| self.messages[at].0));
        expected
    }

    fn keep(&mut self, message: Message) {
        let id = self.unexpected.insert(message.age, message.label.key(), message.age);
        let place = self.messages.partition_point(|(_, other)| other.age < message.age);
        self.messages.insert(place, (id, message));
    }

    fn take_message(&mut self, at: usize) {
        let (id, message) = self.messages.remove(at);
        assert_eq!(self.unexpected.age(id), message.age);
        assert_eq!(self.unexpected.remove(id), message.age);
        self.used_messages.push(message);
    }
}

proptest! {
    #[test]
    fn the_queues_agree_with_the_lists(steps in steps()) {
        let mut model = Model::default();
        for (age, step) in (0..).zip(steps) {
            model.step(age, step);
        }
    }
}

#[test]
#[cfg_attr(miri, ignore = "it is long, and the model runs the same code")]
fn a_search_among_many_masks_follows_about_one_path() {
    const COUNT: u32 = 1 << 12;
    for (tag_shift, ignore_shift) in [(32, 0), (0, 32)] {
        let tag = |n: u32| u64::from(n) << tag_shift;
        let pattern = |n: u32| Pattern::new(0, None, tag(n), u64::from(n) << ignore_shift);
        let mut trie = Trie::default();
        for n in 0..COUNT {
            trie.insert(n, n.into(), pattern(n));
        }
        // An odd multiplier visits every item, in a scattered order.
        for n in (0..COUNT).map(|n| n * 2731 % COUNT) {
            let (found, visits) = trie.find(Pattern::exactly(MatchBits::new(0, 1, tag(n))));
            assert_eq!(found, Some(n));
            assert!(visits <= 2 * COUNT.ilog2() as usize, "{visits} visits");
            trie.remove(n, pattern(n));
        }
        assert!(trie.is_empty());
    }
}

/// Bits that have nothing in common with those of another number, which is the worst case for a trie.
fn scrambled(n: u64) -> u64 {
    (0..3).fold(n + 1, |bits, _| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

#[test]
#[cfg_attr(miri, ignore = "it is long, and the model runs the same code")]
fn deep_queues_with_unrelated_masks_come_to_use_one_table_for_each() {
    const MASKS: u64 = 10;
    const DEPTH: u64 = 2_000;
    let pattern = |n: u64| Pattern::new(0, Some(1), scrambled(n), scrambled(!0 - 1 - n % MASKS));
    let key = |n: u64| MatchBits::new(0, 1, scrambled(n));
    let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
    for n in 0..DEPTH {
        posted.push(n as u32, pattern(n), false);
        unexpected.insert(n, key(n), ());
    }
    for n in (0..5 * DEPTH).map(|n| n * 731 % DEPTH) {
        assert_eq!(posted.first_match(key(n)).map(|entry| entry.id()), Some(n as u32));
        assert_eq!(unexpected.find(&pattern(n)), Some(n as u32));
    }
    assert!(!posted.uses_trie());
    assert_eq!(unexpected.table_count(), MASKS as usize);

    for n in 0..3 * DEPTH {
        assert_eq!(
            unexpected.find(&pattern(n % DEPTH / MASKS * MASKS + 9)).map(|id| id % 10),
            Some(9)
        );
    }
    assert_eq!(unexpected.table_count(), 1);
}
