//! Which of the machine's addresses the settings allow.

use std::net::IpAddr;

use ipnet::IpNet;
use wildmatch::WildMatch;

use super::{Interface, interfaces};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug)]
enum Item {
    /// A lone address is a subnet of one.
    Subnet(IpNet),
    /// It may have `*` and `?`, and fits an interface's name or the text of its address.
    Pattern(WildMatch),
}

impl Item {
    fn parse(text: &str, allows_names: bool) -> Option<Self> {
        let bare = text.replace(['[', ']'], "");
        if let Some(net) = bare.parse().ok().or(bare.parse::<IpAddr>().ok().map(IpNet::from)) {
            return Some(Self::Subnet(net));
        }
        let is_of_address = |symbol: char| symbol.is_ascii_hexdigit() || ".:*?".contains(symbol);
        let is_address_pattern = text.contains(['*', '?']) && text.chars().all(is_of_address);
        // Digits and dots alone are a mistyped address.
        let is_name = !text.contains(['/', '[', ']', '^', '!'])
            && text.contains(|symbol: char| !symbol.is_ascii_digit() && symbol != '.');
        (is_address_pattern || allows_names && is_name)
            .then(|| Self::Pattern(WildMatch::new_case_insensitive(text)))
    }

    fn fits(&self, name: &str, ip: Option<IpAddr>) -> bool {
        match self {
            Self::Subnet(net) => ip.is_some_and(|ip| net.contains(&ip)),
            Self::Pattern(pattern) => {
                pattern.matches(name) || ip.is_some_and(|ip| pattern.matches(&ip.to_string()))
            }
        }
    }
}

/// A list such as `eth*, 10.9.0.0/24, !eth3`. The default allows everything.
///
/// `!` excludes one item. `^` excludes that item and all that follow it, as in NCCL's and Open MPI's lists.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The most wanted first. If there are none, all that is not excluded is wanted.
    wanted: Vec<Item>,
    excluded: Vec<Item>,
}

impl Filter {
    /// Reads a list of addresses and subnets, and with `allows_names` of interfaces too.
    pub fn parse(text: &str, allows_names: bool) -> Option<Self> {
        let mut filter = Self::default();
        if text.eq_ignore_ascii_case("auto") {
            return Some(filter);
        }
        let spaced = text.replace('^', " ^ ").replace('!', " ! ").replace([',', ';'], " ");
        let mut excludes_rest = false;
        let mut excludes_next = false;
        for word in spaced.split_whitespace() {
            if word == "^" || word == "!" {
                excludes_rest |= word == "^";
                excludes_next = true;
            } else if std::mem::take(&mut excludes_next) || excludes_rest {
                filter.excluded.push(Item::parse(word, allows_names)?);
            } else {
                filter.wanted.push(Item::parse(word, allows_names)?);
            }
        }
        (filter.restricts() && !excludes_next).then_some(filter)
    }

    fn restricts(&self) -> bool {
        !(self.wanted.is_empty() && self.excluded.is_empty())
    }

    fn place(&self, name: &str, ip: Option<IpAddr>) -> Option<usize> {
        let fits = |item: &Item| item.fits(name, ip);
        let place = self.wanted.iter().position(fits).or(self.wanted.is_empty().then_some(0));
        place.filter(|_| !self.excluded.iter().any(fits))
    }
}

/// The two settings that choose among the machine's addresses. An address must pass both.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// `MATCHWIRE_INTERFACE`.
    pub interface: Filter,
    /// `MATCHWIRE_ADDRESS`.
    pub address: Filter,
}

impl Selection {
    /// Whether either setting has been given.
    pub fn restricts(&self) -> bool {
        self.interface.restricts() || self.address.restricts()
    }

    /// How early the lists name an interface with this address, the least being first, if they allow it.
    pub fn place(&self, name: &str, ip: Option<IpAddr>) -> Option<(usize, usize)> {
        self.interface.place(name, ip).zip(self.address.place(name, ip))
    }

    /// The addresses that are allowed, the most wanted first. It is an error if there are none.
    pub fn interfaces(&self) -> Result<Vec<Interface>> {
        let all = interfaces()?;
        let allowed = self.among(&all);
        if allowed.is_empty() {
            let found =
                Vec::from_iter(all.iter().map(|found| format!("{} at {}", found.name, found.net)));
            let found =
                if found.is_empty() { "none that is up".to_owned() } else { found.join(", ") };
            let text = format_args!(
                "no interface suits MATCHWIRE_INTERFACE and MATCHWIRE_ADDRESS; there is {found}"
            );
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        Ok(allowed)
    }

    /// The addresses among `all` that are allowed, the most wanted first.
    pub(super) fn among(&self, all: &[Interface]) -> Vec<Interface> {
        let place = |found: &Interface| self.place(&found.name, Some(found.ip()));
        let mut allowed =
            Vec::from_iter(all.iter().filter(|found| place(found).is_some()).cloned());
        allowed.sort_by_cached_key(place);
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MACHINE: [(&str, &str); 5] = [
        ("lo", "127.0.0.1"),
        ("eth0", "10.9.0.1"),
        ("eth0", "fd00::1"),
        ("eth1", "10.8.0.1"),
        ("docker0", "172.17.0.1"),
    ];

    fn chosen(text: &str) -> Vec<usize> {
        let filter = Filter::parse(text, true).unwrap();
        let place = |&at: &usize| filter.place(MACHINE[at].0, MACHINE[at].1.parse().ok());
        let mut chosen = Vec::from_iter((0..MACHINE.len()).filter(|at| place(at).is_some()));
        chosen.sort_by_key(place);
        chosen
    }

    #[test]
    fn lists_patterns_exclusions_and_subnets_choose_in_their_order() {
        for (text, expected) in [
            ("Auto", &[0, 1, 2, 3, 4][..]),
            ("eth1, eno1 ,eth0,", &[3, 1, 2]),
            ("ETH* !Eth1", &[1, 2]),
            ("!lo,eth?", &[1, 2, 3]),
            ("^lo,docker*", &[1, 2, 3]),
            ("^ lo, ^docker0", &[1, 2, 3]),
            ("10.9.0.7/24", &[1]),
            ("[fd00::1];10.8.*", &[2, 3]),
            ("10.0.0.0/8,^10.8.0.0/16", &[1]),
        ] {
            assert_eq!(chosen(text), expected, "{text}");
        }
    }

    #[test]
    fn a_mistyped_list_is_refused() {
        for text in ["", ",", "^", "eth0,!", "10.9.0.0/33", "10.9.0", "eth[01]"] {
            assert!(Filter::parse(text, true).is_none(), "{text}");
        }
        assert!(Filter::parse("eth0", false).is_none() && Filter::parse("10.9.*", false).is_some());
    }
}
