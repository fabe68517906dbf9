//! Prints C that compiles only if the checked-in bindings agree with the installed headers.

use std::mem::offset_of;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
#[path = "../src/launcher/pmix/bindings.rs"]
mod pmix;

fn assert_in_c(expression: &str, value: usize) {
    println!("_Static_assert({expression} == {value}, \"{expression}\");");
}

/// Checks each structure's size, and the offsets of the fields that the provider uses.
macro_rules! structures {
    ($($name:ident { $($($field:ident).+)* })*) => {$(
        assert_in_c(concat!("sizeof(struct ", stringify!($name), ")"), size_of::<$name>());
        $(let field = stringify!($($field).+);
        let expression = format!("offsetof(struct {}, {})", stringify!($name), field.replace("__bindgen_anon_1.", "").replace("type_", "type"));
        assert_in_c(&expression, offset_of!($name, $($field).+));)*
    )*};
}

fn main() {
    for header in
        ["stddef", "infiniband/verbs", "rdma/fi_atomic", "rdma/fi_cm", "rdma/fi_rma", "pmix"]
    {
        println!("#include <{header}.h>");
    }
    verbs();
    fabric();
    pmix();
}

fn pmix() {
    use pmix::*;
    structures! {
        pmix_proc { nspace rank }
        pmix_byte_object { bytes size }
        pmix_value { type_ data.flag data.uint32 data.bo }
        pmix_info { key flags value }
        pmix_pdata { key value }
    }
    for (name, value) in [
        ("PMIX_SUCCESS", PMIX_SUCCESS),
        ("PMIX_GLOBAL", PMIX_GLOBAL),
        ("PMIX_BOOL", PMIX_BOOL),
        ("PMIX_UINT32", PMIX_UINT32),
        ("PMIX_BYTE_OBJECT", PMIX_BYTE_OBJECT),
        ("PMIX_RANK_WILDCARD", u32::MAX - 1),
    ] {
        assert_in_c(name, value as usize);
    }
}

fn fabric() {
    use matchwire_fabric::sys::*;
    structures! {
        fi_info { next caps mode addr_format src_addrlen src_addr tx_attr rx_attr ep_attr domain_attr fabric_attr }
        fi_tx_attr { op_flags msg_order inject_size iov_limit }
        fi_rx_attr { size }
        fi_ep_attr { type_ protocol max_msg_size }
        fi_domain_attr { name threading data_progress resource_mgmt av_type mr_mode mr_key_size cq_data_size }
        fi_fabric_attr { prov_name }
        fi_av_attr { type_ }
        fi_cq_attr { size format wait_obj }
        fi_cq_data_entry { op_context flags len data }
        fi_cq_err_entry { op_context err }
        fi_msg_rma { msg_iov desc iov_count addr rma_iov rma_iov_count context data }
        fi_rma_iov { addr len key }
        fi_atomic_attr { count }
        fi_context2 {}
        fid { ops }
        fid_fabric { ops }
        fid_domain { ops mr }
        fi_ops_ep { cancel }
        fid_ep { ops cm msg rma atomic }
        fid_mr { mem_desc key }
        fid_av { ops }
        fid_cq { ops }
        fi_ops { close bind control }
        fi_ops_fabric { domain eq_open trywait }
        fi_ops_domain { av_open cq_open endpoint query_atomic }
        fi_ops_mr { reg }
        fi_ops_av { insert remove }
        fi_ops_cq { read readerr }
        fi_eq_attr { size wait_obj }
        fi_eq_err_entry { err_data_size }
        fid_eq { ops }
        fi_ops_eq { readerr }
        fi_ops_cm { getname }
        fi_ops_msg { recv send inject }
        fi_ops_rma { readmsg writemsg }
        fi_ops_atomic { readwrite compwrite }
    }
}

fn verbs() {
    use matchwire_verbs::sys::*;
    structures! {
        ibv_context { device ops.poll_cq ops.req_notify_cq ops.post_srq_recv ops.post_send ops.post_recv cmd_fd async_fd }
        ibv_device { transport_type }
        ibv_device_attr { max_qp_wr max_sge max_sge_rd max_cqe max_qp_rd_atom max_qp_init_rd_atom atomic_cap max_srq max_srq_wr phys_port_cnt }
        ibv_port_attr { state active_mtu gid_tbl_len max_msg_sz pkey_tbl_len lid link_layer flags }
        ibv_mr { addr lkey rkey }
        ibv_cq { context cqe }
        ibv_srq { context }
        ibv_qp { context qp_num }
        ibv_comp_channel { fd }
        ibv_srq_init_attr { attr.max_wr attr.max_sge }
        ibv_qp_init_attr { send_cq recv_cq srq cap.max_send_wr cap.max_inline_data qp_type }
        ibv_qp_attr { qp_state path_mtu rq_psn sq_psn dest_qp_num qp_access_flags ah_attr.grh.sgid_index ah_attr.grh.hop_limit ah_attr.grh.traffic_class ah_attr.dlid ah_attr.is_global ah_attr.port_num pkey_index max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt rnr_retry }
        ibv_sge { addr length lkey }
        ibv_send_wr { wr_id next sg_list num_sge opcode send_flags __bindgen_anon_1.imm_data wr.rdma.rkey wr.atomic.compare_add wr.atomic.swap wr.atomic.rkey }
        ibv_recv_wr { wr_id next sg_list num_sge }
        ibv_wc { wr_id status byte_len __bindgen_anon_1.imm_data qp_num wc_flags }
        ibv_async_event { element event_type }
    }
}
