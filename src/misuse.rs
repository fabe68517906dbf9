//! Misuse of buffers and of atomics does not compile. Each case follows its nearest correct form, which does, so
//! that none can fail for an unrelated reason.

/// Makes a pair of doctests from the text before a difference, its two forms, and the text after.
macro_rules! case {
    ($name:ident, $before:literal, $right:literal, $wrong:literal, $after:literal) => {
        #[doc = case!(@test "no_run", $before, $right, $after)]
        #[doc = case!(@test "compile_fail", $before, $wrong, $after)]
        mod $name {}
    };
    (@test $kind:literal, $($code:literal),*) => {
        concat!(
            "```", $kind, "\nuse matchwire::*;\n",
            "fn case(ep: &mut Endpoint, other: &mut Endpoint, peer: Peer) -> Result<()> {\n",
            "let (any, mut bytes) = (Match::any(), vec![0u8; 8]);\n",
            $($code, "\n",)*
            "Ok(()) }\n```",
        )
    };
}

case!(
    a_sink_cannot_be_read_until_it_is_given_back,
    "ep.scope(|s| { let ticket = s.post(Op::recv(any, &mut bytes))?;",
    "Ok(s.wait(ticket).1[0])",
    "Ok(bytes[0])",
    "})?;"
);

case!(
    forgetting_a_ticket_does_not_free_its_source,
    "ep.scope(|s| { std::mem::forget(s.post(Op::send(peer, 1, &bytes))?);",
    "Ok(()) })?; bytes.clear();",
    "bytes.clear(); Ok(()) })?;",
    ""
);

case!(
    a_buffer_must_outlive_its_scope,
    "ep.scope(|s| { let mut inner = vec![0u8; 8];",
    "s.post(Op::recv(any, inner))?;",
    "s.post(Op::recv(any, &mut inner))?;",
    "Ok(()) })?;"
);

case!(
    two_receives_cannot_share_a_slice,
    "let (a, b) = bytes.split_at_mut(4); ep.scope(|s| { s.post(Op::recv(any, &mut *a))?;",
    "s.post(Op::recv(any, b))?;",
    "s.post(Op::recv(any, a))?;",
    "Ok(()) })?;"
);

case!(
    a_ticket_cannot_leave_its_scope,
    "ep.scope(|s| { let ticket = s.post(Op::recv(any, &mut bytes))?;",
    "Ok(ticket.id())",
    "Ok(ticket)",
    "})?;"
);

case!(
    a_ticket_cannot_be_used_in_another_scope,
    "ep.scope(|a| other.scope(|b| { let ticket = a.post(Op::recv(any, &mut bytes))?;",
    "a.wait(ticket).0",
    "b.wait(ticket).0",
    "}))?;"
);

case!(
    a_scope_stays_on_its_thread,
    "ep.scope(|s| std::thread::scope(|threads| {",
    "s.progress();",
    "threads.spawn(|| s.progress());",
    "Ok(()) }))?;"
);

case!(
    a_posted_operation_cannot_borrow,
    "",
    "ep.post(Op::recv(any, bytes))?;",
    "ep.post(Op::recv(any, &mut bytes))?;",
    ""
);

case!(
    a_posted_collective_cannot_borrow_its_source,
    "let (world, source) = (init()?.1, [0u8; 8]); let op = Op::allgather(&world, bytes);",
    "ep.run(op.source(&source)).0?;",
    "ep.post(op.source(&source))?;",
    ""
);

case!(
    a_posted_buffer_is_gone_until_its_completion,
    "let id = ep.post(Op::send(peer, 1, bytes))?;",
    "ep.wait(id)?.take_vec::<u8>().unwrap().clear();",
    "bytes.clear();",
    ""
);

case!(
    a_frozen_buffer_is_no_sink,
    "let buf = ep.alloc(8)?;",
    "ep.post(Op::recv(any, buf))?;",
    "ep.post(Op::recv(any, buf.freeze()))?;",
    ""
);

case!(
    only_plain_data_is_received,
    "",
    "ep.recv(any, &mut [0u8])?;",
    "ep.recv(any, &mut [false])?;",
    ""
);

case!(
    a_claim_is_used_once,
    "let claim = ep.claim(any)?;",
    "",
    "drop(claim);",
    "ep.post(Op::recv_claimed(claim, bytes))?;"
);

case!(
    a_packed_message_cannot_be_read_during_progress,
    "let event = ep.wait_next()?; let message = ep.packed(&event);",
    "message.map(<[u8]>::len); ep.progress();",
    "ep.progress(); message.map(<[u8]>::len);",
    ""
);

case!(
    a_blocking_call_does_not_drop_what_it_received,
    "",
    "ep.recv(any, &mut bytes)?;",
    "ep.recv(any, bytes)?;",
    ""
);

case!(
    an_accumulate_has_the_type_of_its_buffer,
    "let remote = ep.attach(&Key::from_bytes(&bytes)?)?;",
    "ep.accumulate(remote.at(0), &[1f32; 2], Reduce::<f32>::Sum)?;",
    "ep.accumulate(remote.at(0), &[1f32; 2], Reduce::<f64>::Sum)?;",
    ""
);

case!(
    registered_memory_is_not_reduced_as_bytes_by_accident,
    "let (buf, (_, world)) = (ep.alloc(8)?, init()?);",
    "ep.post(Op::allreduce(&world, buf.typed::<f64>(), Reduce::Sum))?;",
    "ep.post(Op::allreduce(&world, buf, Reduce::Sum))?;",
    ""
);

case!(
    a_bare_integer_is_not_added,
    "let word = ep.attach(&Key::from_bytes(&bytes)?)?.at(0);",
    "ep.fetch_add(word, 1u64)?;",
    "ep.fetch_add(word, 1)?;",
    ""
);

case!(
    a_bare_integer_is_not_combined,
    "let word = ep.attach(&Key::from_bytes(&bytes)?)?.at(0);",
    "ep.fetch_op(word, 1u32, Reduce::Max)?;",
    "ep.fetch_op(word, 1, Reduce::Max)?;",
    ""
);

case!(
    a_bare_integer_is_not_swapped,
    "let word = ep.attach(&Key::from_bytes(&bytes)?)?.at(0);",
    "ep.swap(word, I32(-1))?;",
    "ep.swap(word, -1)?;",
    ""
);

case!(
    bare_integers_are_not_compared,
    "let word = ep.attach(&Key::from_bytes(&bytes)?)?.at(0);",
    "ep.compare_swap(word, 0u64, 1)?;",
    "ep.compare_swap(word, 0, 1)?;",
    ""
);

case!(
    a_bare_integer_is_no_operand_of_a_posted_atomic,
    "let word = ep.attach(&Key::from_bytes(&bytes)?)?.at(0);",
    "ep.post(Op::fetch_op(word, 1i64, Reduce::Sum))?;",
    "ep.post(Op::fetch_op(word, 1, Reduce::Sum))?;",
    ""
);

case!(
    a_bare_integer_is_no_operand_of_a_posted_swap,
    "let word = ep.attach(&Key::from_bytes(&bytes)?)?.at(0);",
    "ep.post(Op::swap(word, 1usize))?;",
    "ep.post(Op::swap(word, 1))?;",
    ""
);

case!(
    bare_integers_are_no_operands_of_a_posted_comparison,
    "let word = ep.attach(&Key::from_bytes(&bytes)?)?.at(0);",
    "ep.post(Op::compare_swap(word, I32(0), I32(1)))?;",
    "ep.post(Op::compare_swap(word, 0, 1))?;",
    ""
);

case!(
    a_posted_source_is_borrowed_for_ever_or_not_at_all,
    "",
    "ep.post(Op::send(peer, 1, &b\"static\"[..]))?;",
    "ep.post(Op::send(peer, 1, &bytes[..]))?;",
    ""
);

case!(
    cells_are_never_posted,
    "let cells = Cells::new(bytes.leak());",
    "ep.run(Op::recv(any, cells)).0?;",
    "ep.post(Op::recv(any, cells))?;",
    ""
);

case!(
    a_read_only_owner_is_no_sink,
    "",
    "ep.post(Op::recv(any, OwnerMut::new(bytes)))?;",
    "ep.post(Op::recv(any, Owner::new(bytes)))?;",
    ""
);
