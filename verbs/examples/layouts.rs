//! Prints C that compiles only if the checked-in bindings agree with the installed headers.

use std::mem::offset_of;

use matchwire_verbs::sys::*;

fn assert_in_c(expression: &str, value: usize) {
    println!("_Static_assert({expression} == {value}, \"{expression}\");");
}

/// Checks each structure's size, and the offsets of the fields that the provider uses.
macro_rules! structures {
    ($($name:ident { $($($field:ident).+)* })*) => {$(
        assert_in_c(concat!("sizeof(struct ", stringify!($name), ")"), size_of::<$name>());
        $(let field = stringify!($($field).+);
        let expression = format!("offsetof(struct {}, {})", stringify!($name), field.replace("__bindgen_anon_1.", ""));
        assert_in_c(&expression, offset_of!($name, $($field).+));)*
    )*};
}

fn main() {
    println!("#include <stddef.h>\n#include <rdma/rdma_cma.h>");
    structures! {
        ibv_context { device ops.poll_cq ops.req_notify_cq ops.post_srq_recv ops.post_send ops.post_recv async_fd }
        ibv_device_attr { max_qp_wr max_sge max_sge_rd max_cqe max_qp_rd_atom max_qp_init_rd_atom atomic_cap max_srq max_srq_wr }
        ibv_port_attr { state active_mtu gid_tbl_len max_msg_sz lid link_layer }
        ibv_mr { addr lkey rkey }
        ibv_cq { context cqe }
        ibv_srq { context }
        ibv_qp { context qp_num }
        ibv_comp_channel { fd }
        ibv_srq_init_attr { attr.max_wr attr.max_sge }
        ibv_qp_init_attr { send_cq recv_cq srq cap.max_send_wr cap.max_inline_data qp_type }
        ibv_qp_attr { qp_state path_mtu dest_qp_num qp_access_flags ah_attr.grh.sgid_index ah_attr.dlid ah_attr.is_global max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry }
        ibv_sge { addr length lkey }
        ibv_send_wr { wr_id next sg_list num_sge opcode send_flags __bindgen_anon_1.imm_data wr.rdma.rkey wr.atomic.compare_add wr.atomic.swap wr.atomic.rkey }
        ibv_recv_wr { wr_id next sg_list num_sge }
        ibv_wc { wr_id status byte_len __bindgen_anon_1.imm_data qp_num wc_flags }
        ibv_async_event { element event_type }
        rdma_event_channel { fd }
        rdma_cm_id { verbs context route.addr.addr.ibaddr.sgid port_num }
        rdma_conn_param { private_data private_data_len responder_resources initiator_depth retry_count srq qp_num }
        rdma_cm_event { id event status param.conn }
    }
}
