/*
 * What each driver's device looks like. "Linux" is 6.1, with paths under drivers/infiniband, and
 * "rdma-core" is 44. A limit of 0 is soft-RoCE's own, and no limit is raised above soft-RoCE's.
 */

enum link { ROCE, INFINIBAND, IWARP, EFA };

struct profile {
    const char *name;
    enum link link;
    uint32_t vendor_id;
    int max_inline, max_sge, max_sge_rd, max_qp_wr, max_srq_wr, max_rd_atomic;
    bool lacks_srq, lacks_atomics, lacks_resize_cq, lacks_odp;
    /* Whether an SRQ must be shorter than max_srq_wr. */
    bool refuses_longest_srq;
};

/*
 * rdma-core, providers/mlx5/verbs.c, mlx5_calc_send_wqe: inline data must fit in one WQE. Linux,
 * hw/mlx5/main.c, mlx5_ib_query_device, takes every limit from the firmware, so all are assumed.
 */
#define MLX5 \
    .vendor_id = 0x02c9, .max_inline = 828, .max_sge = 30, .max_sge_rd = 30, .max_qp_wr = 32768, \
    .max_srq_wr = 32767, .max_rd_atomic = 16

/*
 * An E810. Linux, hw/irdma/verbs.c, irdma_query_device, reports no SRQ, atomics or on-demand paging.
 * hw/irdma/user.h: IRDMA_MAX_INLINE_DATA_SIZE, IRDMA_MAX_WQ_FRAGMENT_COUNT and IRDMA_MAX_SGE_RD.
 * hw/irdma/icrdma_hw.h: ICRDMA_MAX_IRD_SIZE. hw/irdma/defs.h: a queue has
 * IRDMA_QP_SW_MAX_WQ_QUANTA less IRDMA_SQ_RSVD quanta, and a WR takes IRDMA_MAX_QUANTA_PER_WR.
 */
#define IRDMA \
    .vendor_id = 0x8086, .max_inline = 101, .max_sge = 13, .max_sge_rd = 13, .max_qp_wr = 4063, \
    .max_rd_atomic = 127, .lacks_srq = true, .lacks_atomics = true, .lacks_odp = true

static const struct profile PROFILES[] = {
    { .name = "rxe" },
    { .name = "mlx5-ib", .link = INFINIBAND, MLX5 },
    { .name = "mlx5-roce", MLX5 },
    {
        .name = "bnxt_re",
        .vendor_id = 0x14e4,
        /* rdma-core, providers/bnxt_re, BNXT_RE_MAX_INLINE_SIZE. */
        .max_inline = 96,
        /* Linux, hw/bnxt_re/qplib_sp.c, bnxt_qplib_get_dev_attr, for a P5 chip. The chip has atomics
         * if PCIe atomics are enabled, which is assumed. It then reports IBV_ATOMIC_GLOB, but
         * soft-RoCE can honour only IBV_ATOMIC_HCA. */
        .max_sge = 6, .max_sge_rd = 6, .max_rd_atomic = 126,
        /* These come from the firmware, and are assumed. */
        .max_qp_wr = 65406, .max_srq_wr = 65534,
        /* Linux, hw/bnxt_re/main.c, bnxt_re_dev_ops, has no resize_cq. */
        .lacks_resize_cq = true, .lacks_odp = true,
        /* Linux, hw/bnxt_re/ib_verbs.c, bnxt_re_create_srq. */
        .refuses_longest_srq = true,
    },
    { .name = "irdma-roce", IRDMA },
    /* Linux, hw/irdma/verbs.c, irdma_init_iw_device: the node is an RNIC. */
    { .name = "irdma-iwarp", .link = IWARP, IRDMA },
    {
        /* Linux, hw/efa/efa_main.c and efa_port_link_layer in hw/efa/efa_verbs.c: the node type and
         * the link layer are unspecified. rdma-core, providers/efa/verbs.c, efa_create_qp: only UD. */
        .name = "efa", .link = EFA,
        .vendor_id = 0x1d0f,
        /* These come from the firmware, and are assumed. */
        .max_inline = 32, .max_sge = 2, .max_sge_rd = 1, .max_qp_wr = 4096,
        /* Linux, hw/efa/efa_verbs.c, efa_query_device, and efa_dev_ops in hw/efa/efa_main.c. */
        .lacks_srq = true, .lacks_atomics = true, .lacks_resize_cq = true, .lacks_odp = true,
    },
};

/* An InfiniBand port is a full member of the default partition and of one more. */
static const uint16_t PKEYS[] = { 0xffff, 0x8001 };
