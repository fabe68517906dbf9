//! Collectives, and the operations that make groups.

use super::{Endpoint, Op, action::Collective};
use crate::{
    Agreement, BorrowedSink, Elements, Group, Layout, NewAgreement, NewGroup, Reduction, Result,
    Schedule, Source, Values, WithSource,
    algorithm::Kind,
    buffer::{Held, Lend, Lent, Portable, Span},
    coll::{Call, Counts, Rule, Selection},
    reduce::Combiner,
};

impl Op<Collective, ()> {
    /// Ends on no rank before every rank has started it.
    #[inline(always)]
    pub fn barrier(group: &Group) -> Self {
        Self::new(Collective(Call::built_in::<u8>(Kind::Barrier, group, 0, Combiner::None)), ())
    }
}

/// Each collective works in place, unless it is given a source with [`source`](Op::source). Blocks are equal,
/// in the order of the ranks, unless it is given [`counts`](Op::counts).
impl<B: Values> Op<Collective, B> {
    #[inline(always)]
    fn built_in(kind: Kind, group: &Group, root: usize, combiner: Combiner, buffer: B) -> Self {
        Self::new(Collective(Call::built_in::<B::Item>(kind, group, root, combiner)), buffer)
    }

    /// Gives every rank the values of `root`.
    #[inline(always)]
    pub fn broadcast(group: &Group, root: usize, values: B) -> Self {
        Self::built_in(Kind::Broadcast, group, root, Combiner::None, values)
    }

    /// Combines all the ranks' values, element by element, into those of `root`. The others' stay.
    #[inline(always)]
    pub fn reduce(
        group: &Group,
        root: usize,
        values: B,
        reduction: impl Into<Reduction<B::Item>>,
    ) -> Self {
        Self::built_in(Kind::Reduce, group, root, reduction.into().into_combiner(), values)
    }

    /// Combines all the ranks' values, element by element, and gives every rank the same bits.
    #[inline(always)]
    pub fn allreduce(group: &Group, values: B, reduction: impl Into<Reduction<B::Item>>) -> Self {
        Self::built_in(Kind::Allreduce, group, 0, reduction.into().into_combiner(), values)
    }

    /// Combines all the ranks' values, and gives each rank its block of the result. In place, that block
    /// is where it was and the rest stay. With a source, `values` is the one block.
    pub fn reduce_scatter(
        group: &Group,
        values: B,
        reduction: impl Into<Reduction<B::Item>>,
    ) -> Self {
        Self::built_in(Kind::ReduceScatter, group, 0, reduction.into().into_combiner(), values)
    }

    /// Gives each rank the combination of the values of the ranks up to and including itself.
    pub fn scan(group: &Group, values: B, reduction: impl Into<Reduction<B::Item>>) -> Self {
        Self::built_in(Kind::Scan, group, 0, reduction.into().into_combiner(), values)
    }

    /// Gives each rank the combination of the values of the ranks before it. The buffer of rank 0 stays as it is.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let mut offset = [0usize];
    /// ep.run(Op::exclusive_scan(&world, &mut offset, Reduce::Sum).source(&[100])).0?;
    /// assert_eq!(offset, [100 * world.rank()]);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "exscan")]
    pub fn exclusive_scan(
        group: &Group,
        values: B,
        reduction: impl Into<Reduction<B::Item>>,
    ) -> Self {
        Self::scan(group, values, reduction).with(Call::make_exclusive)
    }

    /// Gives `root` every rank's block. In place, `values` is all the blocks on the root, whose own is
    /// already there, and the one block elsewhere. With a source, only the root's `values` are used.
    pub fn gather(group: &Group, root: usize, values: B) -> Self {
        Self::built_in(Kind::Gather, group, root, Combiner::None, values)
    }

    /// Gives each rank its block from `root`. `values` is the one block, except on a root that works in
    /// place. Only the root's source is used.
    pub fn scatter(group: &Group, root: usize, values: B) -> Self {
        Self::built_in(Kind::Scatter, group, root, Combiner::None, values)
    }

    /// Fills `all` with every rank's block. In place, this rank's is already there.
    pub fn allgather(group: &Group, all: B) -> Self {
        Self::built_in(Kind::Allgather, group, 0, Combiner::None, all)
    }

    /// Sends each rank its block, and fills `blocks` with those from each.
    pub fn alltoall(group: &Group, blocks: B) -> Self {
        Self::built_in(Kind::Alltoall, group, 0, Combiner::None, blocks)
    }

    /// Runs this rank's steps of a collective of the program's own.
    pub fn schedule(group: &Group, schedule: &Schedule<B::Item>, values: B) -> Self {
        Self::new(Collective(Call::of_schedule(group, schedule)), values)
    }

    /// Reads this rank's input from `source`, so that the buffer is only written. It borrows, so the
    /// operation can be run, or posted in a scope.
    #[inline(always)]
    pub fn source(self, source: &[B::Item]) -> Op<Collective, WithSource<'_, B>> {
        let source = if size_of::<B::Item>() == 0 { &[] } else { bytemuck::cast_slice(source) };
        Op {
            action: self.action,
            buffer: WithSource { buffer: self.buffer, source },
            options: self.options,
        }
    }

    /// Like [`source`](Self::source), for any buffer. With an owned one the operation can be posted, prepared or
    /// awaited. It returns both buffers, as a pair.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let op = Op::allreduce(&world, vec![0u64], Reduce::Sum).source_buffer(vec![1u64]);
    /// let mut count = ep.prepare(op)?;
    /// ep.start(&mut count)?;
    /// ep.finish(&mut count)?;
    /// assert_eq!(count.buffer(), Some(&(vec![world.size() as u64], vec![1])));
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn source_buffer<S: Source + Elements<Item = B::Item>>(
        self,
        source: S,
    ) -> Op<Collective, (B, S)> {
        Op { action: self.action, buffer: (self.buffer, source), options: self.options }
    }
}

impl<B> Op<Collective, B> {
    fn with(mut self, change: impl FnOnce(&mut Call)) -> Self {
        change(&mut self.action.0);
        self
    }

    /// Gives the number of elements in each rank's block, which every rank must give alike. For an
    /// alltoall they are this rank's own: what it receives from each, and unless
    /// [told otherwise](Self::source_counts) what it sends.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// // Rank r has r + 1 elements.
    /// let counts = Vec::from_iter(1..=world.size());
    /// let (own, mut all) = (vec![7u32; world.rank() + 1], vec![0; counts.iter().sum()]);
    /// ep.run(Op::allgather(&world, &mut all).source(&own).counts(&counts)).0?;
    /// assert!(all.iter().all(|&value| value == 7));
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn counts(self, counts: &[usize]) -> Self {
        self.with(|call| call.set_counts(Counts::Buffer, counts))
    }

    /// Gives the number of elements that an alltoall sends to each rank from its source.
    pub fn source_counts(self, counts: &[usize]) -> Self {
        self.with(|call| call.set_counts(Counts::Source, counts))
    }

    /// Like [`counts`](Self::counts), for a gather or a scatter in which only the root knows them. Every rank calls it,
    /// and the others' `counts` are ignored. The root then exchanges a message with each rank.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// // The root puts two elements of each rank at every third place.
    /// let ranks = if world.rank() == 0 { world.size() } else { 0 };
    /// let (counts, starts) = (vec![2; ranks], Vec::from_iter((0..ranks).map(|rank| 3 * rank)));
    /// let mut all = vec![0u8; 3 * ranks];
    /// ep.run(Op::gather(&world, 0, &mut all).source(b"hi").root_counts(&counts).displacements(&starts)).0?;
    /// assert_eq!(all, b"hi\0".repeat(ranks));
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    #[doc(alias = "gatherv", alias = "scatterv")]
    pub fn root_counts(self, counts: &[usize]) -> Self {
        self.counts(counts).with(Call::keep_counts_at_root)
    }

    /// Gives the element of the buffer at which each rank's block starts, for a collective that has counts. The elements
    /// between the blocks are left alone. In a gather or a scatter only the root's are used.
    pub fn displacements(self, starts: &[usize]) -> Self {
        self.with(|call| call.select(Counts::Buffer, Selection::Displacements(starts.to_vec())))
    }

    /// Gives the element of the source at which each rank's block starts, in an alltoall, a scatter or a
    /// reduce-scatter. The blocks may overlap.
    pub fn source_displacements(self, starts: &[usize]) -> Self {
        self.with(|call| call.select(Counts::Source, Selection::Displacements(starts.to_vec())))
    }

    /// Has only the elements of the buffer that `layout` selects take part, as if they were all of it. It takes the place
    /// of any displacements. The ranks' layouts may differ.
    ///
    /// ```
    /// # use matchwire::*;
    /// # let (mut ep, world) = init()?;
    /// let mut grid = [1usize; 6];
    /// let column = Layout::strided::<usize>(1, 1, &[(2, 3)])?;
    /// ep.run(Op::allreduce(&world, &mut grid, Reduce::Sum).layout(&column)).0?;
    /// assert_eq!(grid, [1, world.size(), 1, 1, world.size(), 1]);
    /// # Ok::<(), matchwire::Error>(())
    /// ```
    pub fn layout(self, layout: &Layout) -> Self {
        self.with(|call| call.select(Counts::Buffer, Selection::Layout(layout.clone())))
    }

    /// Has only the elements of the source that `layout` selects take part, as [`layout`](Self::layout) does for the
    /// buffer.
    pub fn source_layout(self, layout: &Layout) -> Self {
        self.with(|call| call.select(Counts::Source, Selection::Layout(layout.clone())))
    }
}

/// Implements `Lend` for the place where an operation with no buffer puts what it makes.
macro_rules! lend_made {
    ($($place:ident: $made:ident,)*) => {$(
        impl Portable for $place {
            fn unpark(_: &Option<Held>) {}
        }

        impl Lend for $place {
            type Back = Option<$made>;
            type Loan = ();
            const IS_FRESH: bool = true;

            fn contiguous_len(&self) -> Option<usize> {
                Some(0)
            }

            fn lend(self) -> Lent<()> {
                Lent { span: Span::EMPTY, held: None, loan: () }
            }

            unsafe fn reclaim((): (), held: Option<Held>) -> Option<$made> {
                held?.buffer.take_made()
            }
        }
    )*};
}

lend_made! {
    NewGroup: Group,
    NewAgreement: Agreement,
}

/// Each of these is a collective of the group that it starts from. A posted one's completion has the new
/// group for [`take_group`](crate::Completion::take_group).
impl Op<Collective, NewGroup> {
    fn by_rule(group: &Group, rule: Rule) -> Self {
        Self::new(Collective(Call::new_group(group, rule)), NewGroup(()))
    }

    /// Makes a group of the same ranks, with channels of its own.
    pub fn duplicate(group: &Group) -> Self {
        Self::by_rule(group, Rule::All)
    }

    /// Makes a group for each colour, ordered by `key` and then by rank. A rank with no colour gets none.
    pub fn split(group: &Group, colour: Option<u64>, key: i64) -> Self {
        Self::by_rule(group, Rule::Split { colour, key })
    }

    /// Makes a group of `ranks`, in that order. Every rank gives the same list.
    pub fn subset(group: &Group, ranks: &[usize]) -> Self {
        Self::by_rule(group, Rule::Listed(ranks.to_vec()))
    }

    /// Makes a group of the ranks on each node.
    pub fn node_group(group: &Group) -> Self {
        Self::by_rule(group, Rule::Node)
    }

    /// Makes a group of the first rank on each node.
    pub fn leader_group(group: &Group) -> Self {
        Self::by_rule(group, Rule::Leaders)
    }
}

/// Defines the blocking forms of collectives, given their arguments before and after the buffer.
macro_rules! in_place {
    ($($name:ident($($root:ident: $type:ty)?) $($reduction:ident)?;)*) => {$(
        #[doc = concat!("Runs [`Op::", stringify!($name), "`] in place.")]
        #[inline]
        pub fn $name<B: Values + BorrowedSink>(
            &mut self,
            group: &Group,
            $($root: $type,)?
            values: B,
            $($reduction: impl Into<Reduction<B::Item>>,)?
        ) -> Result<()> {
            self.run(Op::$name(group, $($root,)? values $(, $reduction)?)).0.map(drop)
        }
    )*};
}

impl Endpoint {
    /// Runs [`Op::barrier`].
    #[inline]
    pub fn barrier(&mut self, group: &Group) -> Result<()> {
        self.run(Op::barrier(group)).0.map(drop)
    }

    in_place! {
        broadcast(root: usize);
        reduce(root: usize) reduction;
        allreduce() reduction;
        reduce_scatter() reduction;
        scan() reduction;
        exclusive_scan() reduction;
        gather(root: usize);
        scatter(root: usize);
        allgather();
        alltoall();
    }

    fn make_group(&mut self, op: Op<Collective, NewGroup>) -> Result<Option<Group>> {
        // The channels of groups that have been dropped are freed first.
        self.progress();
        let (outcome, group) = self.run(op);
        outcome.map(|_| group)
    }

    /// Runs [`Op::duplicate`].
    pub fn duplicate(&mut self, group: &Group) -> Result<Group> {
        Ok(self.make_group(Op::duplicate(group))?.expect("every rank is a member"))
    }

    /// Runs [`Op::split`].
    pub fn split(&mut self, group: &Group, colour: Option<u64>, key: i64) -> Result<Option<Group>> {
        self.make_group(Op::split(group, colour, key))
    }

    /// Runs [`Op::subset`].
    pub fn subset(&mut self, group: &Group, ranks: &[usize]) -> Result<Option<Group>> {
        self.make_group(Op::subset(group, ranks))
    }

    /// Runs [`Op::node_group`].
    pub fn node_group(&mut self, group: &Group) -> Result<Group> {
        Ok(self.make_group(Op::node_group(group))?.expect("every rank is on a node"))
    }

    /// Runs [`Op::leader_group`].
    pub fn leader_group(&mut self, group: &Group) -> Result<Option<Group>> {
        self.make_group(Op::leader_group(group))
    }
}
