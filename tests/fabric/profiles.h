/*
 * What each provider looks like. Paths are in libfabric's prov directory, as of 2.6 unless a version
 * is given. Queues are cut to MAX_DEPTH and iovecs to MAX_IOV, and every key has 8 bytes.
 */

enum { MAX_DEPTH = 1024, MAX_IOV = 4, MAX_DOMAINS = 4 };
/* FI_MR_SCALABLE, which later headers deprecate: offsets, and keys that the client chooses. */
enum { MR_SCALABLE = 1 << 1 };
#define GIGABITS 1000000000ull

enum wait {
    WAIT_REFUSED, /* A CQ with FI_WAIT_FD cannot be opened. */
    WAIT_IGNORED, /* It can be opened, but has no descriptor. */
    WAIT_SILENT,  /* It has a descriptor, which no arrival makes readable. */
    WAIT_WORKS,
};

/* What becomes of a write with FI_REMOTE_CQ_DATA. */
enum write_data { DATA_DELIVERED, DATA_REFUSED, DATA_REFUSED_BY_SOME_PROCESSES, DATA_DROPPED };

/* A domain has no fid_nic if its device has no name. The PCI address is 0000:BUS:00.0. */
struct device { const char *domain, *name; uint8_t bus; };

struct profile {
    const char *name;
    uint32_t version, addr_format, protocol;
    struct device devices[MAX_DOMAINS];
    uint64_t speed; /* In bits per second. */
    uint64_t mode, msg_order;
    int mr_mode;
    size_t inject_size, max_msg_size, max_order_size, depth, iov_limit, cq_data_size;
    /* Whether it reports only as much of msg_order as the hints ask for. */
    bool orders_on_request;
    /* FI_TRANSMIT, FI_RECV or both, for the calls that now and then yield a spurious -FI_EAGAIN. */
    uint64_t flaky;
    enum wait wait;
    enum write_data write_data;
    bool lacks_query_atomic, lacks_trywait, lacks_eq;
};

#define ATOMIC_ORDER \
    (FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)

/* As demanding as the man pages allow. It keeps the real provider's name, domains and addresses. */
static const struct profile STRICTEST = {
    .mode = FI_CONTEXT2,
    .mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT,
    .inject_size = 48, .max_msg_size = 64 << 10, .depth = 16, .iov_limit = 2, .cq_data_size = 4,
    .flaky = FI_TRANSMIT | FI_RECV,
    .write_data = DATA_REFUSED_BY_SOME_PROCESSES,
};

/*
 * psm3/src/psmx3_attr.c, its variant for RMA, and the PSMX3_ limits in psmx3.h. psm2 has the same.
 * psm3/src/psmx3_cq.c, psmx3_cq_enqueue_event: the descriptor is raised only when one of the client's
 * own calls queues an event.
 */
#define PSM \
    .mr_mode = MR_SCALABLE, .inject_size = 64, .max_msg_size = 0xfffff000, .max_order_size = 4096, \
    .depth = MAX_DEPTH, .iov_limit = MAX_IOV, .cq_data_size = 8, .wait = WAIT_SILENT, \
    .msg_order = FI_ORDER_SAS | FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW | \
                 FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW | \
                 ATOMIC_ORDER

/* The number of devices, their PCI addresses and their speeds depend on the machine, and are assumed.
 * So are the versions, and the names of the devices of efa and psm3. */
static const struct profile PROFILES[] = {
    {
        .name = "cxi", .version = FI_VERSION(0, 1),
        .addr_format = FI_ADDR_CXI, .protocol = FI_PROTO_CXI,
        /* cxi/src/cxip_nic.c, cxip_nic_alloc. */
        .devices = { { "cxi0", "cxi0", 0xc2 }, { "cxi1", "cxi1", 0x81 },
                     { "cxi2", "cxi2", 0x42 }, { "cxi3", "cxi3", 0x01 } },
        .speed = 200 * GIGABITS,
        /* cxi/src/cxip_info.c, cxip_prov_key_domain_attr. With FI_MR_ENDPOINT, the endpoint refuses
         * to close before its MRs: cxi/src/cxip_ep.c, cxip_free_endpoint. */
        .mr_mode = FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_ENDPOINT,
        /* cxi/include/cxip.h: CXIP_INJECT_SIZE, CXIP_EP_MAX_MSG_SZ, CXIP_DEFAULT_RX_SIZE,
         * CXIP_REMOTE_CQ_DATA_SZ and CXIP_MSG_ORDER. cxi/src/cxip_info.c: cxip_tx_attr, and the end
         * of cxip_getinfo. */
        .inject_size = 192, .max_msg_size = UINT32_MAX, .depth = 1024, .cq_data_size = 8,
        .msg_order = FI_ORDER_SAS | FI_ORDER_WAW | FI_ORDER_RMA_WAW | FI_ORDER_RMA_RAR | ATOMIC_ORDER,
        .iov_limit = 1, .orders_on_request = true,
        /* cxi/src/cxip_cq.c, cxip_cq_verify_attr. */
        .wait = WAIT_WORKS,
        /* cxi/include/cxip.h, CXIP_WRITEMSG_ALLOWED_FLAGS. */
        .write_data = DATA_REFUSED,
    },
    {
        .name = "efa", .version = FI_VERSION(206, 0),
        .addr_format = FI_ADDR_EFA, .protocol = FI_PROTO_EFA,
        /* efa/src/efa_prov_info.c, efa_prov_info_set_nic_attr. */
        .devices = { { "rdmap16s0-rdm", "rdmap16s0", 16 }, { "rdmap32s0-rdm", "rdmap32s0", 32 },
                     { "rdmap144s0-rdm", "rdmap144s0", 144 },
                     { "rdmap160s0-rdm", "rdmap160s0", 160 } },
        .speed = 100 * GIGABITS,
        /* efa/src/efa_prov_info.c, efa_prov_info_alloc_for_rdm, with SHM_MAX_INJECT_SIZE,
         * EFA_RDM_IOV_LIMIT and EFA_CQ_DATA_SIZE. The real keys have 4 bytes. */
        .mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
        .inject_size = 4096, .max_msg_size = SIZE_MAX, .iov_limit = 4, .cq_data_size = 4,
        .msg_order = FI_ORDER_SAS | ATOMIC_ORDER,
        /* efa/src/efa_user_info.c, where the hints are applied. */
        .orders_on_request = true,
        /* The device's queues come from the firmware. They, and its being busy at times, are assumed. */
        .depth = MAX_DEPTH, .flaky = FI_TRANSMIT,
        /* efa/src/rdm/efa_rdm_cq.c, efa_rdm_cq_configure_wait, with the shm helper on. */
        .wait = WAIT_REFUSED,
    },
    {
        /* All as of 1.22, which has no fid_nic. */
        .name = "opx", .version = FI_VERSION(122, 0),
        .addr_format = FI_ADDR_OPX, .protocol = FI_PROTO_OPX,
        /* opx/src/fi_opx_init.c, fi_opx_fillinfo: the mode is answered whatever the hints offer. */
        .devices = { { .domain = "ib0" } },
        .mode = FI_CONTEXT2 | FI_ASYNC_IOV,
        /* opx/configure.m4, OPX_MR. */
        .mr_mode = MR_SCALABLE,
        /* opx/include/rdma/opx: FI_OPX_HFI1_PACKET_IMM, FI_OPX_MAX_MSG_SIZE, FI_OPX_IOV_LIMIT,
         * FI_OPX_REMOTE_CQ_DATA_SIZE and FI_OPX_DEFAULT_MSG_ORDER. */
        .inject_size = 16, .max_msg_size = SIZE_MAX, .iov_limit = 1, .cq_data_size = 4,
        .msg_order = ATOMIC_ORDER, .depth = MAX_DEPTH,
        /* opx/src/fi_opx_cq.c, fi_opx_cq_open and fi_opx_control_cq. */
        .wait = WAIT_IGNORED,
        /* opx/src/fi_opx_rma.c, fi_opx_writemsg_internal, reads only FI_COMPLETION. */
        .write_data = DATA_DROPPED,
        /* The tables of operations in opx/src/fi_opx_domain.c and fi_opx_fabric.c. */
        .lacks_query_atomic = true, .lacks_trywait = true, .lacks_eq = true,
    },
    {
        .name = "psm3", .version = FI_VERSION(700, 0), PSM,
        .addr_format = FI_ADDR_PSMX3, .protocol = FI_PROTO_PSMX3,
        /* psm3/src/psmx3_init.c, psmx3_update_nic_info. */
        .devices = { { "irdma0", "irdma0", 0x31 } },
        .speed = 100 * GIGABITS,
    },
    {
        .name = "psm2", .version = FI_VERSION(206, 0), PSM,
        .addr_format = FI_ADDR_PSMX2, .protocol = FI_PROTO_PSMX2,
        /* psm2/src/psmx2.h, PSMX2_DOMAIN_NAME. Its fid_nic has only a PCI address, and is left out. */
        .devices = { { .domain = "hfi1" } },
    },
};
