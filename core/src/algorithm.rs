//! The algorithms of each collective, when each applies, and the settings that choose among them.

use std::fmt::Write;

/// The most ranks for an algorithm in which one rank has a message out to every other.
const FEW: usize = 128;

/// All that decides which algorithms apply, and which is best. Every rank has the same.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Case {
    pub(crate) kind: Kind,
    pub(crate) bytes: usize,
    pub(crate) ranks: usize,
    pub(crate) nodes: usize,
    pub(crate) commutes: bool,
    pub(crate) has_counts: bool,
    /// Whether the ranks' values may be combined node by node.
    pub(crate) may_group: bool,
}

macro_rules! algorithms {
    ($($variant:ident $name:literal, $when:literal: |$case:ident| $applies:expr;)*) => {
        /// A pattern of messages.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Algorithm { $($variant),* }

        impl Algorithm {
            /// Its name in settings and tuning files.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// When it applies, in words.
            pub fn condition(self) -> &'static str {
                match self { $(Self::$variant => $when),* }
            }

            pub(crate) fn applies(self, case: &Case) -> bool {
                match self { $(Self::$variant => { let $case = case; $applies }),* }
            }
        }

        macro_rules! name_of { $(($variant) => { $name };)* }
    };
}

algorithms! {
    Binomial "binomial", "always": |_case| true;
    Flat "flat", "up to 128 ranks": |case| case.ranks <= FEW;
    Dissemination "dissemination", "always": |_case| true;
    RecursiveDoubling "recursive_doubling", "always": |_case| true;
    Chain "chain", "always": |_case| true;
    Ring "ring", "unless a reduction is ordered": |case| case.commutes;
    Pairwise "pairwise", "unless a reduction is ordered": |case| case.commutes;
    ScatterAllgather "scatter_allgather", "always": |_case| true;
    ReduceScatterAllgather "reduce_scatter_allgather", "always": |_case| true;
    Bruck "bruck", "always, but for an alltoall with counts": |case| case.kind != Kind::Alltoall || !case.has_counts;
    TwoLevel "two_level", "on several nodes, some with several ranks; for an ordered reduction those must be adjacent; not to a reproducible one":
        |case| 1 < case.nodes && case.nodes < case.ranks && case.may_group;
    Direct "direct", "up to 128 ranks on one node, unless a reduction is ordered": |case| case.nodes == 1 && case.ranks <= FEW && case.commutes;
    Halving "halving", "unless a reduction is ordered": |case| case.commutes;
    Radix "radix", "unless there are counts": |case| !case.has_counts;
}

macro_rules! kinds {
    ($($variant:ident $name:literal: $($algorithm:ident)*;)*) => {
        /// A built-in collective.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum Kind { $($variant),* }

        impl Kind {
            /// Every one.
            pub const ALL: [Self; 10] = [$(Self::$variant),*];

            /// Its name in settings, errors and tuning files.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            /// Its algorithms, of which the first always applies.
            pub fn algorithms(self) -> &'static [Algorithm] {
                match self { $(Self::$variant => &[$(Algorithm::$algorithm),*]),* }
            }

            /// What its setting accepts, in words.
            pub const fn choices(self) -> &'static str {
                match self { $(Self::$variant => concat!("auto, list, or one of these or a unique start of one:" $(, " ", name_of!($algorithm))*)),* }
            }
        }
    };
}

kinds! {
    Barrier "barrier": Dissemination Binomial Flat TwoLevel;
    Broadcast "broadcast": Binomial Flat ScatterAllgather TwoLevel Direct;
    Reduce "reduce": Binomial Flat Pairwise Halving;
    Allreduce "allreduce": RecursiveDoubling Binomial Flat Ring ReduceScatterAllgather TwoLevel Direct;
    ReduceScatter "reduce_scatter": Binomial Pairwise Halving;
    Scan "scan": RecursiveDoubling Chain;
    Gather "gather": Binomial Flat;
    Scatter "scatter": Binomial Flat;
    Allgather "allgather": Bruck Ring Flat;
    Alltoall "alltoall": Pairwise Bruck Flat Radix;
}

impl Kind {
    /// Whether its data is divided among the ranks.
    #[inline]
    pub(crate) fn has_blocks(self) -> bool {
        matches!(
            self,
            Self::ReduceScatter | Self::Gather | Self::Scatter | Self::Allgather | Self::Alltoall
        )
    }

    #[inline]
    pub(crate) fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::Allreduce | Self::ReduceScatter | Self::Scan)
    }
}

/// The settings of collectives, on which all the ranks of a job must agree.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Preferences {
    forced: [Option<Algorithm>; Kind::ALL.len()],
    listed: [bool; Kind::ALL.len()],
    pub is_reproducible: bool,
    pub tunes: bool,
}

impl Preferences {
    /// Takes the value of a collective's setting, unless it is unknown or ambiguous.
    pub fn set(&mut self, kind: Kind, text: &str) -> Option<()> {
        let text = text.to_lowercase().replace(['-', ' '], "_");
        let mut begun =
            kind.algorithms().iter().filter(|algorithm| algorithm.name().starts_with(&text));
        self.forced[kind as usize] = match &*text {
            "auto" | "list" => None,
            _ => Some(*begun.next().filter(|_| begun.next().is_none())?),
        };
        self.listed[kind as usize] = text == "list";
        Some(())
    }

    #[inline]
    pub(crate) fn forced(&self, case: &Case) -> Option<Algorithm> {
        self.forced[case.kind as usize].filter(|algorithm| algorithm.applies(case))
    }

    /// The algorithms of the collectives whose setting is `list`.
    pub(crate) fn listing(&self) -> String {
        let mut text = String::new();
        for kind in Kind::ALL.into_iter().filter(|&kind| self.listed[kind as usize]) {
            let _ = writeln!(text, "The algorithms of {}, and when they apply:", kind.name());
            for algorithm in kind.algorithms() {
                let _ = writeln!(text, "  {:<26}{}", algorithm.name(), algorithm.condition());
            }
        }
        text
    }

    /// Four bits for each setting, in the order of `variable`.
    pub(crate) fn encode(&self) -> u64 {
        let forced =
            self.forced.iter().map(|forced| forced.map_or(0, |algorithm| algorithm as u64 + 1));
        forced
            .chain([self.is_reproducible.into(), self.tunes.into()])
            .rev()
            .fold(0, |bits, setting| bits << 4 | setting)
    }

    /// The variable of the first setting in which two encodings differ.
    pub(crate) fn variable(ours: u64, theirs: u64) -> String {
        let at = (ours ^ theirs).trailing_zeros() as usize / 4;
        match Kind::ALL.get(at) {
            Some(kind) => format!("MATCHWIRE_COLL_{}", kind.name().to_uppercase()),
            None if at == Kind::ALL.len() => "MATCHWIRE_REPRODUCIBLE".to_owned(),
            None => "MATCHWIRE_TUNE".to_owned(),
        }
    }
}
