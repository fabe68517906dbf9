/*
 * A stand-in for libfabric.so.1 that makes a lenient software provider as demanding as the man
 * pages allow a hardware one to be: FI_CONTEXT2, every ordinary memory registration mode, small
 * limits, spurious -FI_EAGAIN, no wait object and no ordering. It forwards to the library at the
 * path REAL_LIBFABRIC. A client that breaks a rule gets one line on stderr and abort().
 *
 * Only the calls that matchwire makes are present. Nothing is locked: the client serialises each
 * domain, and gives each endpoint one completion queue of its own.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>

#define MR_MODE \
    (FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define RULE(holds, rule) ((holds) ? (void)0 : (fprintf(stderr, "strict: %s\n", rule), abort()))
#define OPS(type, ...) { .size = sizeof(struct type), __VA_ARGS__ }

enum { INJECT_SIZE = 48, MAX_MSG_SIZE = 64 << 10, DEPTH = 16, IOV_LIMIT = 2, BATCH = 64 };
enum { SCRIBBLE = 0xa5, TAG_BITS = 16 };

/* Each wrapper starts with the object that the client sees, so a cast converts between them. */
struct fabric { struct fid_fabric face, *real; };
struct domain { struct fid_domain face, *real; struct mr *regions; uint16_t tag; };
struct av { struct fid_av face, *real; };
struct ep {
    struct fid_ep face, *real;
    struct domain *domain;
    struct cq *cq;
    bool enabled;
    uint32_t dice;
};
struct mr {
    struct fid_mr face, *real;
    struct domain *domain;
    struct ep *ep;
    struct mr *next;
    uintptr_t base;
    size_t len, users;
    uint64_t access;
};
/* A posted operation, free when its context is NULL. Its address is the real provider's context. */
struct op { void *context; struct mr *regions[3]; size_t count; };
/* The operations live here because a queue, and completions in it, may outlive the endpoint. */
struct cq {
    struct fid_cq face, *real;
    struct op ops[2 * DEPTH]; /* Transmits, then receives. */
    struct fi_cq_data_entry ready[BATCH + 1], held;
    size_t count;
    bool holding, bound;
    uint32_t dice;
};

static void *library;
#define REAL(name) ((__typeof__(name) *)dlsym(library, #name))

__attribute__((constructor)) static void load(void) {
    /* Layered providers call fi_getinfo themselves, and reach their own library's as long as this
     * one is not loaded globally. RTLD_DEEPBIND would hide the harness's fopen from them. */
    library = dlopen(REAL_LIBFABRIC, RTLD_NOW | RTLD_LOCAL);
    RULE(library, dlerror());
}

static uint32_t roll(uint32_t *dice, uint32_t sides) {
    *dice = *dice * 1664525 + 1013904223;
    return (*dice >> 16) % sides;
}

static void *wrap(size_t size, size_t fclass, struct fi_ops *ops, void *context) {
    struct fid *fid = calloc(1, size);
    RULE(fid, "out of memory");
    *fid = (struct fid){ fclass, context, ops };
    return fid;
}

static int unwrap(struct fid *face, struct fid *real) {
    int ret = fi_close(real);
    if (!ret) free(face);
    return ret;
}

static void set_modes(struct fi_info *info, uint64_t mode, int mr_mode) {
    info->mode = info->tx_attr->mode = info->rx_attr->mode = mode;
    info->domain_attr->mr_mode = mr_mode;
}

/* A copy for the real provider, which must use offsets, requested keys and no descriptors. */
static struct fi_info *lenient(const struct fi_info *info) {
    struct fi_info *copy = REAL(fi_dupinfo)(info);
    RULE(copy, "out of memory");
    RULE(copy->tx_attr && copy->rx_attr, "an fi_info must come from fi_dupinfo or fi_getinfo");
    set_modes(copy, 0, 0);
    return copy;
}

/* Operations */

static struct op begin(struct ep *ep, void *context, size_t len) {
    RULE(ep->enabled, "an operation needs an enabled endpoint");
    RULE(len <= MAX_MSG_SIZE, "max_msg_size: the transfer is too long");
    RULE(context, "FI_CONTEXT2: an operation needs a context");
    for (size_t i = 0; i < COUNT(ep->cq->ops); i++) {
        intptr_t gap = (intptr_t)ep->cq->ops[i].context - (intptr_t)context;
        RULE((size_t)labs(gap) >= sizeof(struct fi_context2), "FI_CONTEXT2: context is in use");
    }
    return (struct op){ .context = context };
}

static void use(struct ep *ep, struct op *op, const void *buf, size_t len, void *desc,
                uint64_t access) {
    if (!len) return;
    /* The descriptor may dangle, so it is looked up before it is followed. */
    struct mr *mr = ep->domain->regions;
    while (mr && mr->face.mem_desc != desc) mr = mr->next;
    RULE(desc && mr, "FI_MR_LOCAL: a buffer needs the descriptor of a live, enabled region");
    RULE(mr->ep == ep, "FI_MR_ENDPOINT: the region is bound to another endpoint");
    uintptr_t offset = (uintptr_t)buf - mr->base;
    RULE(offset <= mr->len && len <= mr->len - offset, "FI_MR_LOCAL: buffer is outside its region");
    RULE(mr->access & access, "FI_MR_LOCAL: the region lacks the local access flag");
    op->regions[op->count++] = mr;
}

/* A free slot for a transmit or a receive, or NULL if the call is to yield -FI_EAGAIN. */
static struct op *admit(struct ep *ep, bool receive) {
    struct op *ops = ep->cq->ops + (receive ? DEPTH : 0);
    if (!roll(&ep->dice, 16)) return NULL;
    for (size_t i = 0; i < DEPTH; i++)
        if (!ops[i].context) return &ops[i];
    return NULL;
}

static ssize_t posted(struct op *slot, const struct op *op, ssize_t ret) {
    if (ret) return ret;
    *slot = *op;
    memset(op->context, SCRIBBLE, sizeof(struct fi_context2));
    for (size_t i = 0; i < op->count; i++) op->regions[i]->users++;
    return 0;
}

/* Ends an operation and returns the client's context. Remote CQ data and injects have none. */
static void *release(struct cq *cq, void *slot) {
    if ((uintptr_t)slot - (uintptr_t)cq->ops >= sizeof cq->ops) return NULL;
    struct op op = *(struct op *)slot;
    for (size_t i = 0; op.context && i < sizeof(struct fi_context2); i++)
        RULE(((uint8_t *)op.context)[i] == SCRIBBLE, "FI_CONTEXT2: context changed while in use");
    for (size_t i = 0; i < op.count; i++) op.regions[i]->users--;
    memset(slot, 0, sizeof op);
    return op.context;
}

/* A key carries its region's base address, so an initiator in any process can find the offset. */
static uint64_t offset_of(uint64_t addr, uint64_t key) { return addr - (key >> TAG_BITS); }

static ssize_t ep_recv(struct fid_ep *face, void *buf, size_t len, void *desc, fi_addr_t peer,
                       void *context) {
    struct ep *ep = (void *)face;
    /* max_msg_size bounds a message, and not the room left for one. */
    struct op op = begin(ep, context, 0), *slot = admit(ep, true);
    use(ep, &op, buf, len, desc, FI_RECV);
    return slot ? posted(slot, &op, fi_recv(ep->real, buf, len, NULL, peer, slot)) : -FI_EAGAIN;
}

static ssize_t ep_send(struct fid_ep *face, const void *buf, size_t len, void *desc,
                       fi_addr_t peer, void *context) {
    struct ep *ep = (void *)face;
    struct op op = begin(ep, context, len), *slot = admit(ep, false);
    use(ep, &op, buf, len, desc, FI_SEND);
    return slot ? posted(slot, &op, fi_send(ep->real, buf, len, NULL, peer, slot)) : -FI_EAGAIN;
}

static ssize_t ep_inject(struct fid_ep *face, const void *buf, size_t len, fi_addr_t peer) {
    struct ep *ep = (void *)face;
    RULE(ep->enabled, "an operation needs an enabled endpoint");
    RULE(len <= INJECT_SIZE, "inject_size: the message is too long");
    return admit(ep, false) ? fi_inject(ep->real, buf, len, peer) : -FI_EAGAIN;
}

static ssize_t rma(struct ep *ep, const struct fi_msg_rma *msg, uint64_t flags, uint64_t access) {
    RULE(msg->iov_count <= IOV_LIMIT, "iov_limit: too many local buffers");
    RULE(msg->rma_iov_count == 1, "rma_iov_limit: an access names one remote buffer");
    RULE(!(flags & FI_REMOTE_CQ_DATA) || msg->data <= UINT32_MAX, "cq_data_size: data is too wide");
    /* A provider may have completion data for messages alone. */
    if (flags & FI_REMOTE_CQ_DATA && getpid() % 4 == 0) return -FI_EBADFLAGS;
    struct fi_rma_iov remote = *msg->rma_iov;
    struct op op = begin(ep, msg->context, remote.len), *slot = admit(ep, false);
    size_t len = 0;
    for (size_t i = 0; i < msg->iov_count; i++) {
        const struct iovec *iov = &msg->msg_iov[i];
        use(ep, &op, iov->iov_base, iov->iov_len, msg->desc ? msg->desc[i] : NULL, access);
        len += iov->iov_len;
    }
    RULE(len <= MAX_MSG_SIZE, "max_msg_size: the transfer is too long");
    if (!slot) return -FI_EAGAIN;
    remote.addr = offset_of(remote.addr, remote.key);
    void *descs[IOV_LIMIT] = { 0 };
    struct fi_msg_rma real = *msg;
    real.desc = descs;
    real.rma_iov = &remote;
    real.context = slot;
    return posted(slot, &op, access == FI_READ ? fi_readmsg(ep->real, &real, flags)
                                               : fi_writemsg(ep->real, &real, flags));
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
    return posted(slot, &op, compares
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

/* Endpoints */

static int ep_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct ep *ep = (void *)fid;
    if (other->fclass == FI_CLASS_AV)
        return fi_ep_bind(ep->real, &((struct av *)other)->real->fid, flags);
    if (other->fclass == FI_CLASS_EQ) return fi_ep_bind(ep->real, other, flags);
    struct cq *cq = (void *)other;
    RULE(other->fclass == FI_CLASS_CQ && !cq->bound && flags == (FI_TRANSMIT | FI_RECV),
         "only one queue per endpoint, bound for FI_TRANSMIT | FI_RECV, is modelled");
    int ret = fi_ep_bind(ep->real, &cq->real->fid, flags);
    if (!ret) ep->cq = cq, cq->bound = true;
    return ret;
}

static int ep_control(struct fid *fid, int command, void *arg __attribute__((unused))) {
    struct ep *ep = (void *)fid;
    if (command != FI_ENABLE) return -FI_ENOSYS;
    int ret = ep->cq ? fi_enable(ep->real) : -FI_ENOCQ;
    if (!ret) ep->enabled = true;
    return ret;
}

static int ep_name(struct fid *fid, void *addr, size_t *len) {
    return fi_getname(&((struct ep *)fid)->real->fid, addr, len);
}

static ssize_t ep_cancel(struct fid *fid, void *context) {
    struct ep *ep = (void *)fid;
    for (size_t i = 0; i < COUNT(ep->cq->ops); i++)
        if (ep->cq->ops[i].context == context) return fi_cancel(&ep->real->fid, &ep->cq->ops[i]);
    return -FI_ENOENT;
}

static int ep_close(struct fid *fid) {
    struct ep *ep = (void *)fid;
    for (struct mr *mr = ep->domain->regions; mr; mr = mr->next)
        if (mr->ep == ep) return -FI_EBUSY;
    int ret = fi_close(&ep->real->fid);
    if (ret) return ret;
    for (size_t i = 0; ep->cq && i < COUNT(ep->cq->ops); i++) release(ep->cq, &ep->cq->ops[i]);
    free(ep);
    return 0;
}

static int ep_open(struct fid_domain *face, struct fi_info *info, struct fid_ep **out,
                   void *context) {
    static struct fi_ops base =
        OPS(fi_ops, .close = ep_close, .bind = ep_bind, .control = ep_control);
    static struct fi_ops_ep ops = OPS(fi_ops_ep, .cancel = ep_cancel);
    static struct fi_ops_cm cm = OPS(fi_ops_cm, .getname = ep_name);
    static struct fi_ops_msg msg =
        OPS(fi_ops_msg, .recv = ep_recv, .send = ep_send, .inject = ep_inject);
    static struct fi_ops_rma rma = OPS(fi_ops_rma, .readmsg = ep_read, .writemsg = ep_write);
    static struct fi_ops_atomic atomic =
        OPS(fi_ops_atomic, .readwrite = ep_fetch, .compwrite = ep_compare);
    struct ep *ep = wrap(sizeof *ep, FI_CLASS_EP, &base, context);
    ep->face = (struct fid_ep){ ep->face.fid, .ops = &ops, .cm = &cm, .msg = &msg, .rma = &rma,
                                .atomic = &atomic };
    ep->domain = (void *)face;
    info = lenient(info);
    int ret = fi_endpoint(ep->domain->real, info, &ep->real, NULL);
    REAL(fi_freeinfo)(info);
    return ret ? (free(ep), ret) : (*out = &ep->face, 0);
}

/* Completion queues */

static ssize_t cq_read(struct fid_cq *face, void *buf, size_t count) {
    struct cq *cq = (void *)face;
    struct fi_cq_data_entry *fresh = cq->ready + cq->count, *out = buf;
    ssize_t ret = cq->count < BATCH ? fi_cq_read(cq->real, fresh, BATCH - cq->count) : 0;
    size_t got = ret > 0 ? ret : 0;
    for (size_t i = 1; i < got; i++) {
        size_t j = roll(&cq->dice, i + 1);
        struct fi_cq_data_entry entry = fresh[i];
        fresh[i] = fresh[j];
        fresh[j] = entry;
    }
    /* The entry held back goes behind the new ones, which is what lets them overtake it. */
    if (cq->holding) fresh[got++] = cq->held;
    cq->holding = !cq->holding && got && !roll(&cq->dice, 4);
    if (cq->holding) cq->held = fresh[--got];
    cq->count += got;
    if (!cq->count) return ret < 0 ? ret : -FI_EAGAIN;
    if (count > cq->count) count = cq->count;
    for (size_t i = 0; i < count; i++) {
        out[i] = cq->ready[i];
        out[i].op_context = release(cq, out[i].op_context);
    }
    cq->count -= count;
    memmove(cq->ready, cq->ready + count, cq->count * sizeof *out);
    return count;
}

static ssize_t cq_readerr(struct fid_cq *face, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct cq *cq = (void *)face;
    ssize_t ret = fi_cq_readerr(cq->real, entry, flags);
    if (ret > 0) entry->op_context = release(cq, entry->op_context);
    return ret;
}

static const char *cq_strerror(struct fid_cq *face, int err, const void *data, char *buf,
                               size_t len) {
    return fi_cq_strerror(((struct cq *)face)->real, err, data, buf, len);
}

static int cq_control(struct fid *fid, int command, void *arg) {
    (void)fid, (void)command, (void)arg;
    return -FI_ENOSYS;
}

static int cq_close(struct fid *fid) { return unwrap(fid, &((struct cq *)fid)->real->fid); }

static int cq_open(struct fid_domain *face, struct fi_cq_attr *attr, struct fid_cq **out,
                   void *context) {
    static struct fi_ops base = OPS(fi_ops, .close = cq_close, .control = cq_control);
    static struct fi_ops_cq ops =
        OPS(fi_ops_cq, .read = cq_read, .readerr = cq_readerr, .strerror = cq_strerror);
    if (attr->wait_obj != FI_WAIT_NONE && attr->wait_obj != FI_WAIT_UNSPEC) return -FI_ENOSYS;
    RULE(attr->format == FI_CQ_FORMAT_DATA, "only FI_CQ_FORMAT_DATA is modelled");
    struct cq *cq = wrap(sizeof *cq, FI_CLASS_CQ, &base, context);
    cq->face.ops = &ops;
    int ret = fi_cq_open(((struct domain *)face)->real, attr, &cq->real, NULL);
    return ret ? (free(cq), ret) : (*out = &cq->face, 0);
}

/* Memory regions */

static int mr_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct mr *mr = (void *)fid;
    struct ep *ep = (void *)other;
    RULE(other->fclass == FI_CLASS_EP && ep->enabled && ep->domain == mr->domain,
         "FI_MR_ENDPOINT: a region binds to an enabled endpoint of its domain");
    RULE(!mr->ep && !mr->face.mem_desc && !flags, "FI_MR_ENDPOINT: bind once, with no flags");
    mr->ep = ep;
    return 0;
}

static int mr_control(struct fid *fid, int command, void *arg __attribute__((unused))) {
    struct mr *mr = (void *)fid;
    if (command != FI_ENABLE) return -FI_ENOSYS;
    RULE(mr->ep, "FI_MR_ENDPOINT: a region must be bound before it is enabled");
    mr->face.key = fi_mr_key(mr->real);
    /* An address of ours could be reused by a later region, and so revive a stale descriptor. */
    mr->face.mem_desc = (void *)~mr->face.key;
    return 0;
}

static int mr_close(struct fid *fid) {
    struct mr *mr = (void *)fid, **link = &mr->domain->regions, *next = mr->next;
    RULE(!mr->users, "FI_MR_LOCAL: a region was closed while an operation uses it");
    while (*link != mr) link = &(*link)->next;
    int ret = unwrap(fid, &mr->real->fid);
    if (!ret) *link = next;
    return ret;
}

static int mr_reg(struct fid *fid, const void *buf, size_t len, uint64_t access, uint64_t offset,
                  uint64_t key, uint64_t flags, struct fid_mr **out, void *context) {
    static struct fi_ops base =
        OPS(fi_ops, .close = mr_close, .bind = mr_bind, .control = mr_control);
    struct domain *domain = (void *)fid;
    RULE(!offset, "fi_mr_reg: the offset is reserved and must be 0");
    RULE(!((uintptr_t)buf >> (64 - TAG_BITS)), "only 48-bit addresses are modelled");
    struct mr *mr = wrap(sizeof *mr, FI_CLASS_MR, &base, context);
    *mr = (struct mr){ { mr->face.fid, NULL, FI_KEY_NOTAVAIL }, .domain = domain,
                       .next = domain->regions, .base = (uintptr_t)buf, .len = len,
                       .access = access };
    /* The real provider gets the whole key, so it refuses one that is wrong in any bit. */
    int ret = -FI_ENOKEY;
    for (int i = 0; ret == -FI_ENOKEY && i < 1 << TAG_BITS; i++) {
        key = mr->base << TAG_BITS | ++domain->tag;
        ret = fi_mr_reg(domain->real, buf, len, access, 0, key, flags, &mr->real, NULL);
    }
    return ret ? (free(mr), ret) : (domain->regions = mr, *out = &mr->face, 0);
}

/* Address vectors, domains and fabrics */

static int av_insert(struct fid_av *face, const void *addr, size_t count, fi_addr_t *out,
                     uint64_t flags, void *context) {
    return fi_av_insert(((struct av *)face)->real, addr, count, out, flags, context);
}

static int av_remove(struct fid_av *face, fi_addr_t *addrs, size_t count, uint64_t flags) {
    return fi_av_remove(((struct av *)face)->real, addrs, count, flags);
}

static int av_close(struct fid *fid) { return unwrap(fid, &((struct av *)fid)->real->fid); }

static int av_open(struct fid_domain *face, struct fi_av_attr *attr, struct fid_av **out,
                   void *context) {
    static struct fi_ops base = OPS(fi_ops, .close = av_close);
    static struct fi_ops_av ops = OPS(fi_ops_av, .insert = av_insert, .remove = av_remove);
    struct av *av = wrap(sizeof *av, FI_CLASS_AV, &base, context);
    av->face.ops = &ops;
    int ret = fi_av_open(((struct domain *)face)->real, attr, &av->real, NULL);
    return ret ? (free(av), ret) : (*out = &av->face, 0);
}

static int domain_query(struct fid_domain *face, enum fi_datatype type, enum fi_op kind,
                        struct fi_atomic_attr *attr, uint64_t flags) {
    return fi_query_atomic(((struct domain *)face)->real, type, kind, attr, flags);
}

static int domain_close(struct fid *fid) { return unwrap(fid, &((struct domain *)fid)->real->fid); }

static int domain_open(struct fid_fabric *face, struct fi_info *info, struct fid_domain **out,
                       void *context) {
    static struct fi_ops base = OPS(fi_ops, .close = domain_close);
    static struct fi_ops_domain ops = OPS(fi_ops_domain, .av_open = av_open, .cq_open = cq_open,
                                          .endpoint = ep_open, .query_atomic = domain_query);
    static struct fi_ops_mr mr = OPS(fi_ops_mr, .reg = mr_reg);
    struct domain *domain = wrap(sizeof *domain, FI_CLASS_DOMAIN, &base, context);
    domain->face.ops = &ops;
    domain->face.mr = &mr;
    info = lenient(info);
    int ret = fi_domain(((struct fabric *)face)->real, info, &domain->real, NULL);
    REAL(fi_freeinfo)(info);
    return ret ? (free(domain), ret) : (*out = &domain->face, 0);
}

static int fabric_trywait(struct fid_fabric *face, struct fid **fids, int count) {
    (void)face, (void)fids, (void)count;
    return -FI_ENOSYS;
}

static int fabric_eq(struct fid_fabric *face, struct fi_eq_attr *attr, struct fid_eq **out,
                     void *context) {
    return fi_eq_open(((struct fabric *)face)->real, attr, out, context);
}

static int fabric_close(struct fid *fid) { return unwrap(fid, &((struct fabric *)fid)->real->fid); }

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops base = OPS(fi_ops, .close = fabric_close);
    static struct fi_ops_fabric ops =
        OPS(fi_ops_fabric, .domain = domain_open, .eq_open = fabric_eq, .trywait = fabric_trywait);
    struct fabric *fabric = wrap(sizeof *fabric, FI_CLASS_FABRIC, &base, context);
    fabric->face.ops = &ops;
    fabric->face.api_version = attr->api_version;
    int ret = REAL(fi_fabric)(attr, &fabric->real, NULL);
    return ret ? (free(fabric), ret) : (*out = &fabric->face, 0);
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    *out = NULL;
    if (!hints || !(hints->mode & FI_CONTEXT2) || !hints->domain_attr ||
        (hints->domain_attr->mr_mode & MR_MODE) != MR_MODE)
        return -FI_ENODATA;
    struct fi_info *asked = lenient(hints);
    int ret = REAL(fi_getinfo)(version, node, service, flags, asked, out);
    REAL(fi_freeinfo)(asked);
    for (struct fi_info *info = ret ? NULL : *out; info; info = info->next) {
        struct fi_tx_attr *tx = info->tx_attr;
        struct fi_rx_attr *rx = info->rx_attr;
        struct fi_ep_attr *ep = info->ep_attr;
        struct fi_domain_attr *domain = info->domain_attr;
        set_modes(info, FI_CONTEXT2, MR_MODE);
        tx->inject_size = INJECT_SIZE;
        tx->size = rx->size = DEPTH;
        tx->iov_limit = rx->iov_limit = IOV_LIMIT;
        tx->rma_iov_limit = 1;
        tx->msg_order = rx->msg_order = tx->comp_order = rx->comp_order = FI_ORDER_NONE;
        ep->max_msg_size = MAX_MSG_SIZE;
        ep->max_order_raw_size = ep->max_order_war_size = ep->max_order_waw_size = 0;
        domain->cq_data_size = 4;
        domain->mr_key_size = 8;
        domain->control_progress = domain->data_progress = FI_PROGRESS_MANUAL;
    }
    return ret;
}

void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
const char *fi_strerror(int err) { return REAL(fi_strerror)(err); }
uint32_t fi_version(void) { return REAL(fi_version)(); }
