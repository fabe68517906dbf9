//! Reads `PMI_process_mapping`, in which a PMI-1 launcher says which node each rank is on.
//!
//! ```text
//! map   = "(vector," list ")"
//! list  = item { "," item }
//! item  = ( node | "(" first node "," nodes "," ranks on each ")" | "[" list "]" ) [ "x" times ]
//! ```
//!
//! A map that is shorter than the job repeats, and one that is longer is cut.

use matchwire_transport::LocalRanks;

use super::{Placement, failure};
use crate::Result;

const MAX_DEPTH: u32 = 16;

struct Reader<'a> {
    rest: &'a str,
    /// The node of each rank so far, for no more than `size` of them.
    nodes: Vec<u32>,
    size: usize,
}

impl Reader<'_> {
    fn skip(&mut self, text: &str) -> Option<()> {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest)
    }

    /// A number, and the text that must follow it.
    fn number(&mut self, then: &str) -> Option<u32> {
        let digits = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        let number = self.rest[..digits].parse().ok()?;
        self.rest = &self.rest[digits..];
        self.skip(then).map(|()| number)
    }

    fn append(&mut self, nodes: impl Iterator<Item = u32>) {
        self.nodes.extend(nodes.take(self.size - self.nodes.len()));
    }

    fn list(&mut self, end: &str, depth: u32) -> Option<()> {
        loop {
            self.item(depth)?;
            if self.skip(",").is_none() {
                return self.skip(end);
            }
        }
    }

    fn item(&mut self, depth: u32) -> Option<()> {
        let start = self.nodes.len();
        if self.skip("[").is_some() {
            self.list("]", depth.checked_sub(1)?)?;
        } else if self.skip("(").is_some() {
            let first = self.number(",")?;
            let count = self.number(",")?;
            let each = self.number(")")?;
            let nodes = first..first.checked_add(if each == 0 { 0 } else { count })?;
            self.append(nodes.flat_map(|node| std::iter::repeat_n(node, each as usize)));
        } else {
            let node = self.number("")?;
            self.append(std::iter::once(node));
        }
        if self.skip("x").is_some() {
            let times = self.number("")?;
            let once = self.nodes.split_off(start);
            self.append(once.iter().copied().cycle().take(once.len().saturating_mul(times as _)));
        }
        Some(())
    }
}

fn nodes(map: &str, size: u32) -> Option<Vec<u32>> {
    let mut reader = Reader { rest: map, nodes: Vec::new(), size: size as usize };
    reader.skip("(vector,")?;
    reader.list(")", MAX_DEPTH)?;
    (reader.rest.is_empty() && !reader.nodes.is_empty()).then_some(reader.nodes)
}

/// An empty map is how a launcher says that it does not know.
pub(super) fn placement(map: &str, rank: u32, size: u32) -> Result<Placement> {
    match nodes(map, size) {
        Some(nodes) if nodes.iter().all(|&node| node == nodes[0]) => Ok(Placement::Together),
        Some(nodes) => {
            let own = nodes[rank as usize % nodes.len()];
            let are_local = nodes.iter().cycle().take(size as usize).map(|&node| node == own);
            Ok(Placement::Node(own, LocalRanks::among(rank as usize, are_local)))
        }
        None if map.is_empty() => Ok(Placement::Unknown),
        None => Err(failure(format_args!(
            "cannot read the launcher's PMI_process_mapping, {map:?}; \
             set MATCHWIRE_NODE to the name of each rank's node"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_each_rank_its_node() {
        for (map, expected) in [
            ("(vector,(0,2,2))", &[0, 0, 1, 1][..]),
            ("(vector,(0,2,1))", &[0, 1, 0, 1, 0]),
            ("(vector,(0,2,1),0)", &[0, 1, 0]),
            ("(vector,[(0,2,1)]x2,0)", &[0, 1, 0, 1, 0]),
            ("(vector,(0,1,3),(1,2,1))", &[0, 0, 0, 1, 2]),
            ("(vector,[2x2,[0,1]x2]x2,7)", &[2, 2, 0, 1, 0, 1, 2, 2, 0, 1, 0, 1, 7]),
            ("(vector,[(0,4000000000,1)]x4000000000)", &[0, 1, 2]),
        ] {
            for (rank, &node) in expected.iter().enumerate() {
                let found = placement(map, rank as u32, expected.len() as u32);
                let count =
                    |ranks: &[u32]| ranks.iter().filter(|&&other| other == node).count() as u32;
                let local = LocalRanks { index: count(&expected[..rank]), count: count(expected) };
                assert_eq!(found.unwrap(), Placement::Node(node, local), "rank {rank} of {map}");
            }
        }
    }

    #[test]
    fn only_the_nodes_that_have_ranks_count() {
        for map in ["(vector,(0,1,1))", "(vector,(3,1,4))", "(vector,(0,2,4))", "(vector,0x4,1)"] {
            assert_eq!(placement(map, 3, 4).unwrap(), Placement::Together, "{map}");
        }
        assert_eq!(placement("", 0, 2).unwrap(), Placement::Unknown);
    }

    #[test]
    fn a_damaged_map_is_an_error_that_shows_it() {
        let whole = "(vector,[(0,2,1)]x2,0)";
        let deep = format!("(vector,{}", "[".repeat(60_000));
        let others =
            ["(vector,(0,9,0))", "(vector,(4294967295,2,1))", "(vector,-1)", "(vector,0)é", &deep];
        for map in (1..whole.len()).map(|end| &whole[..end]).chain(others) {
            assert!(placement(map, 0, 4).unwrap_err().to_string().contains(map), "{map}");
        }
    }
}
