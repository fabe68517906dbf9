/* The part of strict.c that makes QPs and SRQs, connects QPs, and checks what is posted. */

struct qp {
    struct ibv_qp *real;
    struct qp *next;
    /* What the client asked for, which is all that it may use. */
    struct ibv_qp_cap cap;
    int max_sge_rd;
    uint16_t pkey_index;
    bool signals_all;
    /* A CQE with an error has no valid opcode, so after one the WQEs are no longer counted. */
    bool has_failed;
    /* A WQE is in use until its CQE, or a later WQE's, has been polled. */
    uint64_t posted, retired;
    bool is_signaled[]; /* A ring of cap.max_send_wr entries. */
};

/* Guards all of the state in this file. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct qp *buckets[256];
static int live_qps;
/* Every device is soft-RoCE, so all have the same functions. */
static struct ibv_context_ops real_ops;

/* The link to a QP, which is NULL if the QP has been destroyed. */
static struct qp **find_qp(struct ibv_context *context, uint32_t number) {
    struct qp **link = &buckets[number % COUNT(buckets)];
    while (*link && ((*link)->real->context != context || (*link)->real->qp_num != number))
        link = &(*link)->next;
    return link;
}

static struct qp *live_qp(struct ibv_qp *real) {
    struct qp *qp = *find_qp(real->context, real->qp_num);
    RULE(qp, "the QP has been destroyed");
    return qp;
}

/* Posting and polling */

static void check_send(const struct qp *qp, const struct ibv_send_wr *wr) {
    bool is_read = wr->opcode == IBV_WR_RDMA_READ;
    bool is_atomic =
        wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    RULE(!is_atomic || !profile->lacks_atomics, "atomic_cap: the device has no atomics");
    RULE((uint32_t)wr->num_sge <= qp->cap.max_send_sge, "max_send_sge: the WR has too many SGEs");
    RULE(!is_read || wr->num_sge <= qp->max_sge_rd, "max_sge_rd: the read has too many SGEs");
    if (!(wr->send_flags & IBV_SEND_INLINE)) return;
    uint64_t len = 0;
    for (int i = 0; i < wr->num_sge; i++) len += wr->sg_list[i].length;
    RULE(!is_read && !is_atomic, "only sends and writes can be inline");
    RULE(len <= qp->cap.max_inline_data, "max_inline_data: the WR is too long");
}

static int post_send(struct ibv_qp *real, struct ibv_send_wr *first, struct ibv_send_wr **bad) {
    pthread_mutex_lock(&lock);
    struct qp *qp = live_qp(real);
    for (struct ibv_send_wr *wr = first; wr; wr = wr->next) {
        check_send(qp, wr);
        if (qp->has_failed) continue;
        RULE(qp->posted - qp->retired < qp->cap.max_send_wr, "max_send_wr: the send queue is full");
        qp->is_signaled[qp->posted++ % qp->cap.max_send_wr] =
            qp->signals_all || wr->send_flags & IBV_SEND_SIGNALED;
    }
    pthread_mutex_unlock(&lock);
    int ret = real_ops.post_send(real, first, bad);
    if (ret) {
        pthread_mutex_lock(&lock);
        for (struct ibv_send_wr *wr = *bad; wr && qp->posted > qp->retired; wr = wr->next)
            qp->posted--;
        pthread_mutex_unlock(&lock);
    }
    return ret;
}

static int post_recv(struct ibv_qp *real, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    RULE(!real->srq, "a QP with an SRQ has no receive queue of its own");
    pthread_mutex_lock(&lock);
    uint32_t most = live_qp(real)->cap.max_recv_sge;
    pthread_mutex_unlock(&lock);
    for (struct ibv_recv_wr *wr = first; wr; wr = wr->next)
        RULE((uint32_t)wr->num_sge <= most, "max_recv_sge: the WR has too many SGEs");
    return real_ops.post_recv(real, first, bad);
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wcs) {
    int count = real_ops.poll_cq(cq, room, wcs);
    if (count <= 0) return count;
    pthread_mutex_lock(&lock);
    for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
        struct qp *qp = *find_qp(cq->context, wc->qp_num);
        if (qp && wc->status != IBV_WC_SUCCESS) qp->has_failed = true;
        if (!qp || qp->has_failed || wc->opcode & IBV_WC_RECV) continue;
        while (qp->retired < qp->posted)
            if (qp->is_signaled[qp->retired++ % qp->cap.max_send_wr]) break;
    }
    pthread_mutex_unlock(&lock);
    return count;
}

/* The header's inline functions call through this table. */
static void intercept_fast_path(struct ibv_context_ops *ops) {
    pthread_mutex_lock(&lock);
    if (!real_ops.post_send) real_ops = *ops;
    pthread_mutex_unlock(&lock);
    RULE(ops->post_send == real_ops.post_send, "only devices of one driver are modelled");
    ops->post_send = post_send;
    ops->post_recv = post_recv;
    ops->poll_cq = poll_cq;
}

/* Creating and destroying */

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init) {
    uint32_t asked = init->attr.max_wr;
    if (profile->lacks_srq) return FAIL(EOPNOTSUPP);
    if (injects(CREATE_SRQ)) return FAIL(ENOMEM);
    if ((int64_t)asked > device_attr(pd->context).max_srq_wr - profile->refuses_longest_srq)
        return FAIL(EINVAL);
    struct ibv_srq *srq = REAL(ibv_create_srq)(pd, init);
    if (!srq) return NULL;
    init->attr.max_wr = asked;
    record("srq %u\n", asked);
    return srq;
}

int ibv_destroy_srq(struct ibv_srq *srq) { return REAL(ibv_destroy_srq)(srq); }

static bool fits(const struct ibv_qp_init_attr *init, const struct ibv_device_attr *device) {
    const struct ibv_qp_cap *cap = &init->cap;
    uint32_t wrs = device->max_qp_wr, sges = device->max_sge;
    return cap->max_send_wr <= wrs && cap->max_send_sge <= sges &&
           cap->max_inline_data <= (uint32_t)(profile->max_inline ?: INT_MAX) &&
           (init->srq || (cap->max_recv_wr <= wrs && cap->max_recv_sge <= sges));
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init) {
    RULE(init->qp_type == IBV_QPT_RC, "only RC QPs are modelled");
    struct ibv_device_attr device = device_attr(pd->context);
    struct ibv_qp_cap cap = init->cap;
    if (profile->link == EFA) return FAIL(EOPNOTSUPP);
    if (!fits(init, &device)) return FAIL(EINVAL);
    if (injects(CREATE_QP)) return FAIL(ENOMEM);

    pthread_mutex_lock(&lock);
    bool has_room = live_qps < device.max_qp && live_qps < limits[FREE_QPS].value;
    struct ibv_qp *real = has_room ? REAL(ibv_create_qp)(pd, init) : FAIL(ENOMEM);
    if (real) {
        struct qp *qp = calloc(1, sizeof *qp + cap.max_send_wr * sizeof(bool));
        RULE(qp, "out of memory");
        *qp = (struct qp){ .real = real, .cap = cap, .max_sge_rd = device.max_sge_rd,
                           .signals_all = init->sq_sig_all };
        *find_qp(real->context, real->qp_num) = qp;
        live_qps++;
    }
    pthread_mutex_unlock(&lock);
    if (!real) return NULL;
    /* Soft-RoCE rounds the capacities up, which another driver need not do. */
    init->cap = cap;
    record("qp send_wr=%u inline=%u\n", cap.max_send_wr, cap.max_inline_data);
    return real;
}

int ibv_destroy_qp(struct ibv_qp *real) {
    /* The real call can wait for another thread to acknowledge an event, so it is not locked. */
    pthread_mutex_lock(&lock);
    struct qp *qp = live_qp(real);
    *find_qp(real->context, real->qp_num) = qp->next;
    pthread_mutex_unlock(&lock);
    int ret = REAL(ibv_destroy_qp)(real);
    pthread_mutex_lock(&lock);
    if (ret) {
        qp->next = NULL;
        *find_qp(real->context, real->qp_num) = qp;
    } else {
        free(qp);
        live_qps--;
    }
    pthread_mutex_unlock(&lock);
    return ret;
}

/* Connecting */

/* The attributes that ibv_modify_qp(3) requires of an RC QP on its way to each state. */
static int required_mask(enum ibv_qp_state from, enum ibv_qp_state to) {
    if (from == IBV_QPS_RESET && to == IBV_QPS_INIT)
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    if (from == IBV_QPS_INIT && to == IBV_QPS_RTR)
        return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (from == IBV_QPS_RTR && to == IBV_QPS_RTS)
        return IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
               IBV_QP_MAX_QP_RD_ATOMIC;
    return 0;
}

static void check_ranges(struct ibv_context *context, const struct ibv_qp_attr *attr, int mask) {
    struct ibv_device_attr device = device_attr(context);
#define AT_MOST(bit, field, most) \
    RULE(!(mask & bit) || attr->field <= (most), "ibv_modify_qp: " #field " is out of range")
    AT_MOST(IBV_QP_PKEY_INDEX, pkey_index, profile->link == INFINIBAND ? COUNT(PKEYS) - 1 : 0);
    AT_MOST(IBV_QP_AV, ah_attr.sl, 15);
    AT_MOST(IBV_QP_DEST_QPN, dest_qp_num, 0xffffff);
    AT_MOST(IBV_QP_RQ_PSN, rq_psn, 0xffffff);
    AT_MOST(IBV_QP_SQ_PSN, sq_psn, 0xffffff);
    AT_MOST(IBV_QP_MIN_RNR_TIMER, min_rnr_timer, 31);
    AT_MOST(IBV_QP_TIMEOUT, timeout, 31);
    AT_MOST(IBV_QP_RETRY_CNT, retry_cnt, 7);
    AT_MOST(IBV_QP_RNR_RETRY, rnr_retry, 7);
    AT_MOST(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, device.max_qp_rd_atom);
    AT_MOST(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, device.max_qp_init_rd_atom);
#undef AT_MOST
}

/* Turns a path to a LID into the RoCE v2 path to the IPv4 address that ends in that octet. */
static void translate_path(struct ibv_context *context, struct ibv_ah_attr *path) {
    RULE(path->dlid && path->dlid <= UINT8_MAX, "InfiniBand: the path needs the peer's LID");
    RULE(!path->src_path_bits, "InfiniBand: the port has only one LID");
    if (path->is_global) {
        union ibv_gid peer = gid_of(path->dlid);
        RULE(!path->grh.sgid_index, "InfiniBand: the port has only GID 0");
        RULE(!memcmp(&path->grh.dgid, &peer, sizeof peer), "InfiniBand: the GID is not the LID's");
    }
    union ibv_gid gid;
    int index = find_ipv4_gid(context, path->port_num, &gid);
    RULE(index >= 0, "InfiniBand: the path needs a port that has a LID");
    gid.raw[15] = path->dlid;
    *path = (struct ibv_ah_attr){ .grh = { .dgid = gid, .sgid_index = index, .hop_limit = 64 },
                                  .is_global = 1, .port_num = path->port_num };
}

int ibv_modify_qp(struct ibv_qp *real, struct ibv_qp_attr *asked, int mask) {
    enum ibv_qp_state from = real->state, to = mask & IBV_QP_STATE ? asked->qp_state : from;
    bool to_rtr = from == IBV_QPS_INIT && to == IBV_QPS_RTR;
    bool to_rts = from == IBV_QPS_RTR && to == IBV_QPS_RTS;
    RULE(!(required_mask(from, to) & ~mask), "ibv_modify_qp: a required attribute is missing");
    RULE(!to_rtr || profile->link != IWARP, "iWARP: a QP can be connected only through rdma_cm");
    check_ranges(real->context, asked, mask);

    struct ibv_qp_attr attr = *asked;
    attr.pkey_index = 0;
    if (mask & IBV_QP_AV) {
        if (profile->link == INFINIBAND) translate_path(real->context, &attr.ah_attr);
        RULE(attr.ah_attr.is_global, "RoCE: the path needs a GRH");
    }
    if (to_rtr && injects(RTR_TIMEOUT)) return errno = ETIMEDOUT;
    int ret = REAL(ibv_modify_qp)(real, &attr, mask);
    if (ret) return ret;

    pthread_mutex_lock(&lock);
    struct qp *qp = live_qp(real);
    if (mask & IBV_QP_PKEY_INDEX) qp->pkey_index = asked->pkey_index;
    if (to == IBV_QPS_RESET) qp->posted = qp->retired = qp->has_failed = 0;
    unsigned pkey_index = qp->pkey_index;
    pthread_mutex_unlock(&lock);
    const struct ibv_ah_attr *path = &asked->ah_attr;
    if (to_rtr)
        record("rtr sl=%u pkey_index=%u sgid_index=%u traffic_class=%u\n", path->sl, pkey_index,
               path->grh.sgid_index, path->grh.traffic_class);
    if (to_rts) record("rts timeout=%u retry=%u\n", asked->timeout, asked->retry_cnt);
    return 0;
}
