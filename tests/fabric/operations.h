/* The part of strict.c that checks, posts and ends sends, receives, reads, writes and atomics. */

/* How many bytes of an operation's context belong to the provider. */
static size_t context_size(void) {
    return profile->mode & FI_CONTEXT2 ? sizeof(struct fi_context2) : 0;
}

static struct op begin(struct ep *ep, void *context, size_t len) {
    RULE(ep->enabled, "an operation needs an enabled endpoint");
    RULE(len <= profile->max_msg_size, "max_msg_size: the transfer is too long");
    RULE(context, "FI_CONTEXT2: an operation needs a context");
    EACH_OP(other, ep->cq) {
        intptr_t gap = (intptr_t)other->context - (intptr_t)context;
        RULE((size_t)labs(gap) >= context_size(), "FI_CONTEXT2: context is in use");
    }
    return (struct op){ .context = context };
}

static void use(struct ep *ep, struct op *op, const void *buf, size_t len, void *desc,
                uint64_t access) {
    if (!len || (!desc && !(profile->mr_mode & FI_MR_LOCAL))) return;
    /* The descriptor may dangle, so it is looked up before it is followed. */
    struct mr *mr = ep->domain->regions;
    while (mr && mr->face.mem_desc != desc) mr = mr->next;
    RULE(desc && mr, "FI_MR_LOCAL: a buffer needs the descriptor of a live, enabled region");
    RULE(mr->ep == ep || !(profile->mr_mode & FI_MR_ENDPOINT),
         "FI_MR_ENDPOINT: the region is bound to another endpoint");
    uintptr_t offset = (uintptr_t)buf - mr->base;
    RULE(offset <= mr->len && len <= mr->len - offset, "FI_MR_LOCAL: buffer is outside its region");
    RULE(mr->access & access, "FI_MR_LOCAL: the region lacks the local access flag");
    op->regions[op->count++] = mr;
}

/* A free slot for a transmit or a receive, or NULL if the call is to yield -FI_EAGAIN. */
static struct op *admit(struct ep *ep, bool receive) {
    struct queue *queue = &ep->cq->queues[receive ? RECEIVES : TRANSMITS];
    if (profile->flaky & (receive ? FI_RECV : FI_TRANSMIT) && !roll(&ep->dice, 16)) return NULL;
    for (size_t i = 0; i < profile->depth; i++) {
        if (queue->ops[i].context) continue;
        if (queue->reach <= i) queue->reach = i + 1;
        return &queue->ops[i];
    }
    return NULL;
}

static struct queue *queue_of(struct cq *cq, const struct op *slot) {
    return &cq->queues[slot >= cq->queues[RECEIVES].ops ? RECEIVES : TRANSMITS];
}

static ssize_t posted(struct ep *ep, struct op *slot, const struct op *op, ssize_t ret) {
    if (ret) return ret;
    *slot = *op;
    memset(op->context, SCRIBBLE, context_size());
    for (size_t i = 0; i < op->count; i++) op->regions[i]->users++;
    queue_of(ep->cq, slot)->posted++;
    size_t receives = ep->cq->queues[RECEIVES].posted;
    if (ep->most_receives < receives) ep->most_receives = receives;
    return 0;
}

static struct arrays *copy_arrays(const struct fi_msg_rma *msg) {
    struct arrays *copy = malloc(sizeof *copy);
    RULE(copy, "out of memory");
    *copy = (struct arrays){ .msg = *msg, .rma_iov = *msg->rma_iov };
    for (size_t i = 0; i < msg->iov_count; i++) {
        copy->iov[i] = msg->msg_iov[i];
        copy->desc[i] = msg->desc ? msg->desc[i] : NULL;
    }
    return copy;
}

static bool are_unchanged(const struct arrays *copy) {
    const struct fi_msg_rma *msg = &copy->msg;
    return !memcmp(copy->iov, msg->msg_iov, msg->iov_count * sizeof *copy->iov) &&
           (!msg->desc || !memcmp(copy->desc, msg->desc, msg->iov_count * sizeof *copy->desc)) &&
           !memcmp(&copy->rma_iov, msg->rma_iov, sizeof copy->rma_iov);
}

/* Ends an operation and returns the client's context. Remote CQ data and injects have none. */
static void *release(struct cq *cq, void *slot) {
    if ((uintptr_t)slot - (uintptr_t)cq->queues >= sizeof cq->queues) return NULL;
    struct op op = *(struct op *)slot;
    if (!op.context) return NULL;
    for (size_t i = 0; i < context_size(); i++)
        RULE(((uint8_t *)op.context)[i] == SCRIBBLE, "FI_CONTEXT2: context changed while in use");
    RULE(!op.arrays || are_unchanged(op.arrays),
         "FI_ASYNC_IOV: an iovec, descriptor or rma_iov array changed while in use");
    free(op.arrays);
    for (size_t i = 0; i < op.count; i++) op.regions[i]->users--;
    queue_of(cq, slot)->posted--;
    memset(slot, 0, sizeof op);
    return op.context;
}

/* A key carries its region's base address, so an initiator in any process can find the offset. */
static uint64_t offset_of(uint64_t addr, uint64_t key) {
    return profile->mr_mode & FI_MR_VIRT_ADDR ? addr - (key >> TAG_BITS) : addr;
}

static ssize_t ep_recv(struct fid_ep *face, void *buf, size_t len, void *desc, fi_addr_t peer,
                       void *context) {
    struct ep *ep = (void *)face;
    /* max_msg_size bounds a message, and not the room left for one. */
    struct op op = begin(ep, context, 0), *slot = admit(ep, true);
    use(ep, &op, buf, len, desc, FI_RECV);
    if (!slot) return -FI_EAGAIN;
    return posted(ep, slot, &op, fi_recv(ep->real, buf, len, NULL, peer, slot));
}

static ssize_t ep_send(struct fid_ep *face, const void *buf, size_t len, void *desc,
                       fi_addr_t peer, void *context) {
    struct ep *ep = (void *)face;
    struct op op = begin(ep, context, len), *slot = admit(ep, false);
    use(ep, &op, buf, len, desc, FI_SEND);
    if (ep->longest_message < len) ep->longest_message = len;
    if (!slot) return -FI_EAGAIN;
    return posted(ep, slot, &op, fi_send(ep->real, buf, len, NULL, peer, slot));
}

static ssize_t ep_inject(struct fid_ep *face, const void *buf, size_t len, fi_addr_t peer) {
    struct ep *ep = (void *)face;
    RULE(ep->enabled, "an operation needs an enabled endpoint");
    RULE(len <= profile->inject_size, "inject_size: the message is too long");
    if (ep->longest_message < len) ep->longest_message = len;
    return admit(ep, false) ? fi_inject(ep->real, buf, len, peer) : -FI_EAGAIN;
}

static ssize_t rma(struct ep *ep, const struct fi_msg_rma *msg, uint64_t flags, uint64_t access) {
    RULE(msg->iov_count <= profile->iov_limit, "iov_limit: too many local buffers");
    RULE(msg->rma_iov_count == 1, "rma_iov_limit: an access names one remote buffer");
    if (flags & FI_REMOTE_CQ_DATA) {
        enum write_data fate = profile->write_data;
        RULE(profile->cq_data_size == 8 || msg->data <= UINT32_MAX, "cq_data_size: data is too wide");
        /* A provider may have completion data for messages alone. */
        if (fate == DATA_REFUSED || (fate == DATA_REFUSED_BY_SOME_PROCESSES && getpid() % 4 == 0))
            return -FI_EBADFLAGS;
        if (fate == DATA_DROPPED) flags &= ~FI_REMOTE_CQ_DATA;
    }
    struct fi_rma_iov remote = *msg->rma_iov;
    struct op op = begin(ep, msg->context, remote.len), *slot = admit(ep, false);
    size_t len = 0;
    for (size_t i = 0; i < msg->iov_count; i++) {
        const struct iovec *iov = &msg->msg_iov[i];
        use(ep, &op, iov->iov_base, iov->iov_len, msg->desc ? msg->desc[i] : NULL, access);
        len += iov->iov_len;
    }
    RULE(len <= profile->max_msg_size, "max_msg_size: the transfer is too long");
    if (!slot) return -FI_EAGAIN;
    remote.addr = offset_of(remote.addr, remote.key);
    void *descs[MAX_IOV] = { 0 };
    struct fi_msg_rma real = *msg;
    real.desc = descs;
    real.rma_iov = &remote;
    real.context = slot;
    op.is_read = access == FI_READ;
    ssize_t ret = op.is_read ? fi_readmsg(ep->real, &real, flags) : fi_writemsg(ep->real, &real, flags);
    if (!ret && profile->mode & FI_ASYNC_IOV) op.arrays = copy_arrays(msg);
    return posted(ep, slot, &op, ret);
}

static ssize_t ep_read(struct fid_ep *face, const struct fi_msg_rma *msg, uint64_t flags) {
    return rma((void *)face, msg, flags, FI_READ);
}

static ssize_t ep_write(struct fid_ep *face, const struct fi_msg_rma *msg, uint64_t flags) {
    return rma((void *)face, msg, flags, FI_WRITE);
}

static ssize_t ep_compare(struct fid_ep *face, const void *buf, size_t count, void *desc,
                          const void *compare, void *compare_desc, void *result, void *result_desc,
                          fi_addr_t peer, uint64_t addr, uint64_t key, enum fi_datatype type,
                          enum fi_op kind, void *context) {
    struct ep *ep = (void *)face;
    RULE(type == FI_UINT64 && count == 1, "only atomics on one FI_UINT64 are modelled");
    bool compares = kind >= FI_CSWAP && kind <= FI_MSWAP;
    struct op op = begin(ep, context, 8), *slot = admit(ep, false);
    use(ep, &op, buf, kind == FI_ATOMIC_READ ? 0 : 8, desc, FI_WRITE);
    use(ep, &op, compare, compares ? 8 : 0, compare_desc, FI_WRITE);
    use(ep, &op, result, 8, result_desc, FI_READ);
    if (!slot) return -FI_EAGAIN;
    addr = offset_of(addr, key);
    return posted(ep, slot, &op, compares
        ? fi_compare_atomic(ep->real, buf, 1, NULL, compare, NULL, result, NULL, peer, addr, key,
                            type, kind, slot)
        : fi_fetch_atomic(ep->real, buf, 1, NULL, result, NULL, peer, addr, key, type, kind, slot));
}

static ssize_t ep_fetch(struct fid_ep *face, const void *buf, size_t count, void *desc,
                        void *result, void *result_desc, fi_addr_t peer, uint64_t addr,
                        uint64_t key, enum fi_datatype type, enum fi_op kind, void *context) {
    return ep_compare(face, buf, count, desc, NULL, NULL, result, result_desc, peer, addr, key,
                      type, kind, context);
}

static int ep_fetch_valid(struct fid_ep *face, enum fi_datatype type, enum fi_op kind,
                          size_t *count) {
    return fi_fetch_atomicvalid(((struct ep *)face)->real, type, kind, count);
}

static int ep_compare_valid(struct fid_ep *face, enum fi_datatype type, enum fi_op kind,
                            size_t *count) {
    return fi_compare_atomicvalid(((struct ep *)face)->real, type, kind, count);
}

static int ep_write_valid(struct fid_ep *face, enum fi_datatype type, enum fi_op kind,
                          size_t *count) {
    return fi_atomicvalid(((struct ep *)face)->real, type, kind, count);
}
