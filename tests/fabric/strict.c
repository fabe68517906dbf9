/*
 * A stand-in for libfabric.so.1 that makes a lenient software provider as demanding as a hardware
 * one. It forwards to the library at the path REAL_LIBRARY. A client that breaks a rule gets one line
 * on stderr and abort().
 *
 *   STAND_IN      a provider from profiles.h, which is then offered beside the real ones, and runs
 *                 over tcp on loopback. If it is unset, the real providers become as demanding as the
 *                 man pages allow: FI_CONTEXT2, every ordinary memory registration mode, small
 *                 limits, spurious -FI_EAGAIN, no wait object and no ordering.
 *   STAND_IN_LOG  a file that gets a line for each fi_getinfo, domain and CQ, and two for each
 *                 endpoint that is closed.
 *
 * Only the calls that matchwire makes are present. Nothing is locked: the client serialises each
 * domain, and gives each endpoint one completion queue of its own.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>

#include "profiles.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define RULE(holds, rule) ((holds) ? (void)0 : (fprintf(stderr, "strict: %s\n", rule), abort()))
#define OPS(type, ...) { .size = sizeof(struct type), __VA_ARGS__ }

enum { BATCH = 64, SCRIBBLE = 0xa5, TAG_BITS = 16 };

/* Each wrapper starts with the object that the client sees, so a cast converts between them. */
struct fabric {
    struct fid_fabric face, *real;
    struct fi_info *loopback; /* What a named profile's domains and endpoints really are. */
};
struct domain {
    struct fid_domain face, *real;
    struct fabric *fabric;
    struct mr *regions;
    uint16_t tag;
};
struct av { struct fid_av face, *real; };
struct ep {
    struct fid_ep face, *real;
    struct domain *domain;
    struct cq *cq;
    bool enabled, ordered;
    size_t most_receives, longest_message;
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
/* The arrays that a client has passed for a read or a write, and what was in them. */
struct arrays {
    struct fi_msg_rma msg;
    struct iovec iov[MAX_IOV];
    void *desc[MAX_IOV];
    struct fi_rma_iov rma_iov;
};
/* A posted operation, free when its context is NULL. Its address is the real provider's context. */
struct op {
    void *context;
    struct mr *regions[MAX_IOV];
    size_t count;
    bool is_read;
    struct arrays *arrays; /* Only with FI_ASYNC_IOV. */
};
/* The slots from `reach` on have never been used. */
struct queue { struct op ops[MAX_DEPTH]; size_t reach, posted; };
enum { TRANSMITS, RECEIVES };
/* The operations live here because a queue, and completions in it, may outlive the endpoint. */
struct cq {
    struct fid_cq face, *real;
    struct queue queues[2];
    struct fi_cq_data_entry ready[BATCH + 1], held;
    size_t count;
    bool holding, bound, ordered, waits, abandoned;
    int silent_file;
    uint32_t dice;
};

#define EACH_OP(name, cq) \
    for (struct queue *queue = (cq)->queues; queue <= &(cq)->queues[RECEIVES]; queue++) \
        for (struct op *name = queue->ops; name < queue->ops + queue->reach; name++)

static void *library;
#define REAL(name) ((__typeof__(name) *)dlsym(library, #name))

static const struct profile *profile;

__attribute__((constructor)) static void load(void) {
    const char *name = getenv("STAND_IN");
    if (!name || !*name) profile = &STRICTEST;
    for (size_t i = 0; !profile && i < COUNT(PROFILES); i++)
        if (!strcmp(PROFILES[i].name, name)) profile = &PROFILES[i];
    RULE(profile, "STAND_IN names no profile of libfabric");
    /* Layered providers call fi_getinfo themselves, and reach their own library's as long as this
     * one is not loaded globally. RTLD_DEEPBIND would hide the harness's fopen from them. */
    library = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    RULE(library, dlerror());
}

/* Appends a line to the log in one write, so that the lines of several processes do not mix. */
__attribute__((format(printf, 1, 2))) static void record(const char *format, ...) {
    const char *path = getenv("STAND_IN_LOG");
    if (!path) return;
    int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
    RULE(file >= 0, "STAND_IN_LOG cannot be opened");
    va_list arguments;
    va_start(arguments, format);
    vdprintf(file, format, arguments);
    va_end(arguments);
    close(file);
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

/* Whether a real endpoint has been left open, which keeps the real objects under it busy. */
static bool has_abandoned;

static int unwrap(struct fid *face, struct fid *real) {
    int ret = fi_close(real);
    if (ret == -FI_EBUSY && has_abandoned) ret = 0;
    if (!ret) free(face);
    return ret;
}

#include "info.h"
#include "operations.h"
#include "regions.h"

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
    if (!ret) ep->cq = cq, cq->bound = true, cq->ordered = ep->ordered;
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
    EACH_OP(op, ep->cq)
        if (op->context == context) return fi_cancel(&ep->real->fid, op);
    return -FI_ENOENT;
}

/*
 * Before 1.18, tcp crashes if an endpoint is closed halfway through a read. A client can avoid that
 * only if it knows the provider's name, so under a named profile the real endpoint is left open.
 */
static bool would_crash_on_close(struct ep *ep) {
    if (!profile->name || !ep->cq || REAL(fi_version)() >= FI_VERSION(1, 18)) return false;
    EACH_OP(op, ep->cq)
        if (op->is_read) return true;
    return false;
}

static int ep_close(struct fid *fid) {
    struct ep *ep = (void *)fid;
    for (struct mr *mr = ep->domain->regions; mr; mr = mr->next)
        if (mr->ep == ep) return -FI_EBUSY;
    if (would_crash_on_close(ep)) {
        ep->cq->abandoned = has_abandoned = true;
    } else {
        int ret = fi_close(&ep->real->fid);
        if (ret) return ret;
    }
    if (ep->cq) {
        EACH_OP(op, ep->cq) release(ep->cq, op);
    }
    record("receives %zu\nlongest-message %zu\n", ep->most_receives, ep->longest_message);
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
        OPS(fi_ops_atomic, .readwrite = ep_fetch, .compwrite = ep_compare,
            .writevalid = ep_write_valid, .readwritevalid = ep_fetch_valid,
            .compwritevalid = ep_compare_valid);
    struct ep *ep = wrap(sizeof *ep, FI_CLASS_EP, &base, context);
    ep->face = (struct fid_ep){ ep->face.fid, .ops = &ops, .cm = &cm, .msg = &msg, .rma = &rma,
                                .atomic = &atomic };
    ep->domain = (void *)face;
    ep->ordered = profile->name && info->tx_attr->msg_order & FI_ORDER_SAS;
    info = lenient(ep->domain->fabric->loopback ?: info);
    int ret = fi_endpoint(ep->domain->real, info, &ep->real, NULL);
    REAL(fi_freeinfo)(info);
    return ret ? (free(ep), ret) : (*out = &ep->face, 0);
}

/* Completion queues */

static ssize_t cq_read(struct fid_cq *face, void *buf, size_t count) {
    struct cq *cq = (void *)face;
    struct fi_cq_data_entry *fresh = cq->ready + cq->count, *out = buf;
    if (cq->abandoned) return -FI_EAGAIN;
    ssize_t ret = cq->count < BATCH ? fi_cq_read(cq->real, fresh, BATCH - cq->count) : 0;
    size_t got = ret > 0 ? ret : 0;
    for (size_t i = 1; !cq->ordered && i < got; i++) {
        size_t j = roll(&cq->dice, i + 1);
        struct fi_cq_data_entry entry = fresh[i];
        fresh[i] = fresh[j];
        fresh[j] = entry;
    }
    /* The entry held back goes behind the new ones, which is what lets them overtake it. */
    if (cq->holding) fresh[got++] = cq->held;
    cq->holding = !cq->ordered && !cq->holding && got && !roll(&cq->dice, 4);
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
    struct cq *cq = (void *)fid;
    if (command != FI_GETWAIT || !cq->waits) return -FI_ENOSYS;
    if (profile->wait == WAIT_WORKS) return fi_control(&cq->real->fid, command, arg);
    *(int *)arg = cq->silent_file;
    return 0;
}

static int cq_close(struct fid *fid) {
    struct cq *cq = (void *)fid;
    int silent_file = cq->silent_file, ret = unwrap(fid, &cq->real->fid);
    if (!ret && silent_file >= 0) close(silent_file);
    return ret;
}

static int cq_open(struct fid_domain *face, struct fi_cq_attr *attr, struct fid_cq **out,
                   void *context) {
    static struct fi_ops base = OPS(fi_ops, .close = cq_close, .control = cq_control);
    static struct fi_ops_cq ops =
        OPS(fi_ops_cq, .read = cq_read, .readerr = cq_readerr, .strerror = cq_strerror);
    bool may_wait = attr->wait_obj == FI_WAIT_UNSPEC ||
                    (attr->wait_obj == FI_WAIT_FD && profile->wait != WAIT_REFUSED);
    if (attr->wait_obj != FI_WAIT_NONE && !may_wait) return -FI_ENOSYS;
    RULE(attr->format == FI_CQ_FORMAT_DATA, "only FI_CQ_FORMAT_DATA is modelled");
    struct cq *cq = wrap(sizeof *cq, FI_CLASS_CQ, &base, context);
    cq->face.ops = &ops;
    cq->waits = may_wait && (profile->wait == WAIT_SILENT || profile->wait == WAIT_WORKS);
    struct fi_cq_attr real = *attr;
    real.wait_obj = cq->waits && profile->wait == WAIT_WORKS ? FI_WAIT_FD : FI_WAIT_NONE;
    /* A size of 0 leaves the choice to the provider, and hardware chooses a large one. */
    if (profile->name && !real.size) real.size = 4 * MAX_DEPTH;
    int ret = fi_cq_open(((struct domain *)face)->real, &real, &cq->real, NULL);
    if (ret) return free(cq), ret;
    cq->silent_file = cq->waits && profile->wait == WAIT_SILENT ? eventfd(0, EFD_CLOEXEC) : -1;
    record("cq %zu\n", attr->size);
    return *out = &cq->face, 0;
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
    static struct fi_ops_domain ops_without_query =
        OPS(fi_ops_domain, .av_open = av_open, .cq_open = cq_open, .endpoint = ep_open);
    static struct fi_ops_mr mr = OPS(fi_ops_mr, .reg = mr_reg);
    struct domain *domain = wrap(sizeof *domain, FI_CLASS_DOMAIN, &base, context);
    domain->face.ops = profile->lacks_query_atomic ? &ops_without_query : &ops;
    domain->face.mr = &mr;
    domain->fabric = (void *)face;
    struct fi_info *real = lenient(domain->fabric->loopback ?: info);
    int ret = fi_domain(domain->fabric->real, real, &domain->real, NULL);
    REAL(fi_freeinfo)(real);
    if (ret) return free(domain), ret;
    record("domain %s\n", info->domain_attr->name);
    return *out = &domain->face, 0;
}

static int fabric_trywait(struct fid_fabric *face, struct fid **fids, int count) {
    RULE(count == 1 && fids[0]->fclass == FI_CLASS_CQ, "only waiting for one CQ is modelled");
    struct cq *cq = (void *)fids[0];
    if (!cq->waits) return -FI_ENOSYS;
    if (cq->count || cq->holding) return -FI_EAGAIN;
    if (profile->wait == WAIT_SILENT || cq->abandoned) return 0;
    struct fid *real = &cq->real->fid;
    return fi_trywait(((struct fabric *)face)->real, &real, 1);
}

static int fabric_eq(struct fid_fabric *face, struct fi_eq_attr *attr, struct fid_eq **out,
                     void *context) {
    if (profile->lacks_eq) return -FI_ENOSYS;
    return fi_eq_open(((struct fabric *)face)->real, attr, out, context);
}

static int fabric_close(struct fid *fid) {
    struct fi_info *info = ((struct fabric *)fid)->loopback;
    int ret = unwrap(fid, &((struct fabric *)fid)->real->fid);
    if (!ret) REAL(fi_freeinfo)(info);
    return ret;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **out, void *context) {
    static struct fi_ops base = OPS(fi_ops, .close = fabric_close);
    static struct fi_ops_fabric ops =
        OPS(fi_ops_fabric, .domain = domain_open, .eq_open = fabric_eq, .trywait = fabric_trywait);
    static struct fi_ops_fabric ops_without_trywait =
        OPS(fi_ops_fabric, .domain = domain_open, .eq_open = fabric_eq);
    if (profile->name && !is_profile(attr->prov_name)) return REAL(fi_fabric)(attr, out, context);
    struct fabric *fabric = wrap(sizeof *fabric, FI_CLASS_FABRIC, &base, context);
    fabric->face.ops = profile->lacks_trywait ? &ops_without_trywait : &ops;
    fabric->face.api_version = attr->api_version;
    if (profile->name) {
        fabric->loopback = loopback(attr->api_version);
        attr = fabric->loopback->fabric_attr;
    }
    int ret = REAL(fi_fabric)(attr, &fabric->real, NULL);
    if (ret) return REAL(fi_freeinfo)(fabric->loopback), free(fabric), ret;
    return *out = &fabric->face, 0;
}

const char *fi_strerror(int err) { return REAL(fi_strerror)(err); }
uint32_t fi_version(void) { return REAL(fi_version)(); }
