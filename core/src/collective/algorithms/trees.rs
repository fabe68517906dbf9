//! Collectives along a tree. Every subtree is a run of adjacent ranks, whatever the root, so blocks need
//! no rotating and a reduction keeps its order.

use std::ops::Range;

use crate::collective::plan::{Blocks, Draft, Stretch};

/// One rank's place in a tree.
pub(super) struct Tree {
    parent: Option<usize>,
    /// Its subtree.
    ranks: Range<usize>,
    /// Each with its subtree. From the last back, each subtree borders on those of the ones so far.
    children: Vec<(usize, Range<usize>)>,
}

impl Tree {
    /// Each rank that has a run of ranks hands the half that it is not in to that half's first.
    pub(super) fn binomial(d: &Draft<'_>, root: usize) -> Self {
        let (mut tree, mut head, mut run) =
            (Self { parent: None, ranks: 0..d.size, children: vec![] }, root, 0..d.size);
        while run.len() > 1 {
            let middle = run.start + run.len().div_ceil(2);
            let (low, high) = (run.start..middle, middle..run.end);
            let (kept, given) = if head < middle { (low, high) } else { (high, low) };
            if given.contains(&d.me) {
                (tree.parent, tree.ranks, head, run) =
                    (Some(head), given.clone(), given.start, given);
            } else {
                tree.children.extend((head == d.me).then_some((given.start, given)));
                run = kept;
            }
        }
        tree
    }

    /// Every other rank is a child of the root.
    pub(super) fn flat(d: &Draft<'_>, root: usize) -> Self {
        let others = (root + 1..d.size).rev().chain(0..root);
        match d.me == root {
            true => Self {
                parent: None,
                ranks: 0..d.size,
                children: others.map(|rank| (rank, rank..rank + 1)).collect(),
            },
            false => Self { parent: Some(root), ranks: d.me..d.me + 1, children: vec![] },
        }
    }

    pub(super) fn broadcast(&self, d: &mut Draft<'_>, values: Stretch) {
        if let Some(parent) = self.parent {
            d.receive(parent, values);
            d.wait();
        }
        self.children.iter().for_each(|&(child, _)| d.send(child, values));
        d.wait();
    }

    /// The root copies the values once, to where all its children can read them.
    pub(super) fn broadcast_through_scratch(&self, d: &mut Draft<'_>, values: Stretch) {
        const PIECE: usize = 256 << 10;
        const AHEAD: usize = 4 * PIECE;
        let staging = self.parent.is_none().then(|| d.scratch(values.len.min(AHEAD)));
        d.plan.shares_scratch = true;
        for start in (0..values.len.max(1)).step_by(PIECE) {
            let piece = values.part(start..values.len.min(start + PIECE));
            self.parent.inspect(|&parent| d.receive(parent, piece));
            if let Some(staged) =
                staging.map(|staging| staging.part(start % AHEAD..start % AHEAD + piece.len))
            {
                d.copy(piece, staged);
                self.children.iter().for_each(|&(child, _)| d.send(child, staged));
            }
            if (start + PIECE).is_multiple_of(AHEAD) {
                d.wait();
            }
        }
        d.wait();
    }

    /// `sum` takes the result on the root. Elsewhere it may be used, and is otherwise scratch memory.
    pub(super) fn reduce(&self, d: &mut Draft<'_>, input: Stretch, sum: Option<Stretch>) {
        let mut partial = input;
        if self.parent.is_none() || !self.children.is_empty() {
            partial = sum.unwrap_or_else(|| d.scratch(input.len));
            d.copy(input, partial);
            let theirs = d.scratch(input.len);
            for &(child, _) in self.children.iter().rev() {
                d.receive(child, theirs);
                d.wait();
                d.merge(partial, theirs, child < d.me && !d.commutes);
            }
        }
        self.parent.inspect(|&parent| d.send(parent, partial));
        d.wait();
    }

    /// Where this rank keeps its subtree's blocks, and a function from some of its ranks to theirs.
    fn holding<'a>(
        &self,
        d: &mut Draft<'_>,
        blocks: Blocks<'a>,
        own: Stretch,
        all: Stretch,
    ) -> impl Fn(Range<usize>) -> Stretch + use<'a> {
        let bytes = blocks.of(self.ranks.clone());
        let held = match self.parent {
            None => all,
            Some(_) if self.children.is_empty() => own,
            Some(_) => d.scratch(bytes.len()),
        };
        move |ranks| {
            held.part(
                blocks.start(ranks.start) - bytes.start..blocks.start(ranks.end) - bytes.start,
            )
        }
    }

    /// `all` is used only on the root.
    pub(super) fn gather(&self, d: &mut Draft<'_>, blocks: Blocks<'_>, own: Stretch, all: Stretch) {
        let of = self.holding(d, blocks, own, all);
        d.copy(own, of(d.me..d.me + 1));
        self.children.iter().rev().for_each(|(child, ranks)| d.receive(*child, of(ranks.clone())));
        d.wait();
        self.parent.inspect(|&parent| d.send(parent, of(self.ranks.clone())));
        d.wait();
    }

    /// `all` is used only on the root.
    pub(super) fn scatter(
        &self,
        d: &mut Draft<'_>,
        blocks: Blocks<'_>,
        all: Stretch,
        own: Stretch,
    ) {
        let of = self.holding(d, blocks, own, all);
        self.parent.inspect(|&parent| d.receive(parent, of(self.ranks.clone())));
        d.wait();
        self.children.iter().for_each(|(child, ranks)| d.send(*child, of(ranks.clone())));
        d.copy(of(d.me..d.me + 1), own);
        d.wait();
    }
}
