/*
 * A stand-in for libibverbs.so.1 that makes soft-RoCE look and refuse like another driver. It
 * forwards to the library at the path REAL_LIBRARY. A client that breaks a rule gets one line on
 * stderr and abort(). Devices keep their names, since clients look them up in sysfs.
 *
 *   STAND_IN         a name from profiles.h; "rxe" if unset.
 *   STAND_IN_LIMITS  such as "max_qp=12,max_cqe=1024". It lowers max_qp, max_cqe, max_srq_wr or
 *                    max_qp_wr. free_qps limits the live QPs of a process and is not reported.
 *   STAND_IN_FAULTS  such as "rtr-timeout=2,create-srq=1,create-qp=1". That many of the first such
 *                    calls in each process fail.
 *   STAND_IN_LOG     a file that gets a line for each object made, QP connected and fault injected.
 *
 * Only the calls that matchwire makes are present. Any thread may make them.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <infiniband/verbs.h>

/* The header wraps these functions in macros of the same names. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#include "profiles.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define RULE(holds, rule) ((holds) ? (void)0 : (fprintf(stderr, "strict: %s\n", rule), abort()))
#define FAIL(number) (errno = (number), NULL)

static void *library;
#define REAL(name) ((__typeof__(name) *)dlsym(library, #name))

static const struct profile *profile;

/* Settings */

struct setting { const char *key; int value; };
enum { MAX_QP, MAX_CQE, MAX_SRQ_WR, MAX_QP_WR, FREE_QPS };
static struct setting limits[] = {
    [MAX_QP] = { "max_qp", INT_MAX },         [MAX_CQE] = { "max_cqe", INT_MAX },
    [MAX_SRQ_WR] = { "max_srq_wr", INT_MAX }, [MAX_QP_WR] = { "max_qp_wr", INT_MAX },
    [FREE_QPS] = { "free_qps", INT_MAX },
};
enum fault { RTR_TIMEOUT, CREATE_SRQ, CREATE_QP };
static struct setting faults[] = {
    [RTR_TIMEOUT] = { "rtr-timeout", 0 },
    [CREATE_SRQ] = { "create-srq", 0 },
    [CREATE_QP] = { "create-qp", 0 },
};

static void read_settings(const char *variable, struct setting *settings, size_t count) {
    for (const char *text = getenv(variable); text && *text; text += *text == ',') {
        char key[32];
        int value, len;
        RULE(sscanf(text, "%31[^=,]=%d%n", key, &value, &len) == 2 && value >= 0,
             "STAND_IN_LIMITS and STAND_IN_FAULTS are lists of KEY=NUMBER");
        size_t i = 0;
        while (i < count && strcmp(settings[i].key, key)) i++;
        RULE(i < count, "STAND_IN_LIMITS or STAND_IN_FAULTS has an unknown key");
        settings[i].value = value;
        text += len;
    }
}

__attribute__((constructor)) static void load(void) {
    const char *name = getenv("STAND_IN");
    for (size_t i = 0; i < COUNT(PROFILES); i++)
        if (!strcmp(PROFILES[i].name, name && *name ? name : "rxe")) profile = &PROFILES[i];
    RULE(profile, "STAND_IN names no profile of libibverbs");
    read_settings("STAND_IN_LIMITS", limits, COUNT(limits));
    read_settings("STAND_IN_FAULTS", faults, COUNT(faults));
    /* A driver's plug-in depends on "libibverbs.so.1", which is now this library. It finds the real
     * one's symbols because they are global. The client gets ours because it uses dlsym. For the
     * same reason, no function here may call one that is exported from here. */
    library = dlopen(REAL_LIBRARY, RTLD_NOW | RTLD_GLOBAL);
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

static bool injects(enum fault fault) {
    if (__atomic_fetch_sub(&faults[fault].value, 1, __ATOMIC_RELAXED) <= 0) return false;
    record("fault %s\n", faults[fault].key);
    return true;
}

/* Devices and ports */

static void lower(int *value, int limit) {
    if (*value > limit) *value = limit;
}

static int query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    int ret = REAL(ibv_query_device)(context, attr);
    if (ret) return ret;
    if (profile->vendor_id) attr->vendor_id = profile->vendor_id;
    lower(&attr->max_sge, profile->max_sge ?: INT_MAX);
    lower(&attr->max_sge_rd, profile->max_sge_rd ?: INT_MAX);
    lower(&attr->max_qp_wr, profile->max_qp_wr ?: INT_MAX);
    lower(&attr->max_srq_wr, profile->max_srq_wr ?: INT_MAX);
    lower(&attr->max_qp_rd_atom, profile->max_rd_atomic ?: INT_MAX);
    lower(&attr->max_qp_init_rd_atom, profile->max_rd_atomic ?: INT_MAX);
    lower(&attr->max_qp, limits[MAX_QP].value);
    lower(&attr->max_cqe, limits[MAX_CQE].value);
    lower(&attr->max_srq_wr, limits[MAX_SRQ_WR].value);
    lower(&attr->max_qp_wr, limits[MAX_QP_WR].value);
    if (profile->lacks_srq) attr->max_srq = attr->max_srq_wr = attr->max_srq_sge = 0;
    if (profile->lacks_atomics) attr->atomic_cap = IBV_ATOMIC_NONE;
    if (profile->link == EFA) attr->max_qp_rd_atom = attr->max_qp_init_rd_atom = 0;
    if (profile->link == INFINIBAND) attr->max_pkeys = COUNT(PKEYS);
    return 0;
}

/* Whether a query that the stand-in makes for itself succeeds. A test may fail any one system call, and a real driver
 * would have made none here. */
#define LEARNS(query) (!(query) || !(query))

/* What the client is told of a device. */
static struct ibv_device_attr device_attr(struct ibv_context *context) {
    struct ibv_device_attr attr;
    RULE(LEARNS(query_device(context, &attr)), "the device cannot be queried");
    return attr;
}

/* Finds a port's first real GID that is an IPv4 address, and returns its index, or else -1. */
static int find_ipv4_gid(struct ibv_context *context, uint8_t port, union ibv_gid *gid) {
    static const uint8_t MAPPED[12] = { [10] = 0xff, 0xff };
    for (int index = 0; index < 16; index++)
        if (LEARNS(REAL(ibv_query_gid)(context, port, index, gid)) && !memcmp(gid, MAPPED, sizeof MAPPED))
            return index;
    return -1;
}

/* A port's LID is the last octet of its IPv4 address. Without an address it has none. */
static uint8_t lid_of(struct ibv_context *context, uint8_t port) {
    union ibv_gid gid;
    return find_ipv4_gid(context, port, &gid) < 0 ? 0 : gid.raw[15];
}

/* The default subnet prefix, and a GUID that ends in the LID. */
static union ibv_gid gid_of(uint8_t lid) {
    return (union ibv_gid){ .raw = { 0xfe, 0x80, [8] = 0x00, 0x02, 0xc9, 0x03, [15] = lid } };
}

#include "queues.h"

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = REAL(ibv_get_device_list)(count);
    for (struct ibv_device **device = list; device && *device; device++) {
        if (profile->link == IWARP) {
            (*device)->node_type = IBV_NODE_RNIC;
            (*device)->transport_type = IBV_TRANSPORT_IWARP;
        } else if (profile->link == EFA) {
            (*device)->node_type = IBV_NODE_UNSPECIFIED;
            (*device)->transport_type = IBV_TRANSPORT_UNSPECIFIED;
        }
    }
    return list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(device);
    if (context) intercept_fast_path(&context->ops);
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr) {
    return query_device(context, attr);
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out) {
    /* The older structure is a prefix of the present one, up to its flags. */
    struct ibv_port_attr *attr = (void *)out;
    int ret = REAL(ibv_query_port)(context, port, out);
    if (ret || profile->link == ROCE) return ret;
    attr->gid_tbl_len = 1;
    attr->flags &= ~IBV_QPF_GRH_REQUIRED;
    if (profile->link == EFA) attr->link_layer = IBV_LINK_LAYER_UNSPECIFIED;
    if (profile->link == INFINIBAND) {
        attr->link_layer = IBV_LINK_LAYER_INFINIBAND;
        attr->port_cap_flags &= ~IBV_PORT_IP_BASED_GIDS;
        attr->pkey_tbl_len = COUNT(PKEYS);
        attr->lid = lid_of(context, port);
        attr->sm_lid = 1;
        /* A port that the subnet manager has given no LID stays in this state. */
        if (!attr->lid && attr->state == IBV_PORT_ACTIVE) attr->state = IBV_PORT_INIT;
    }
    return 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    if (profile->link != ROCE && index) return errno = EINVAL, -1;
    int ret = REAL(ibv_query_gid)(context, port, index, gid);
    if (!ret && profile->link == INFINIBAND) *gid = gid_of(lid_of(context, port));
    return ret;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
    if (profile->link != INFINIBAND) return REAL(ibv_query_pkey)(context, port, index, pkey);
    if ((size_t)index >= COUNT(PKEYS)) return errno = EINVAL, -1;
    *pkey = htobe16(PKEYS[index]);
    return 0;
}

/* Memory regions */

static struct ibv_mr *reg_mr(struct ibv_pd *pd, void *addr, size_t len, uint64_t iova,
                             unsigned access) {
    RULE(!(access & IBV_ACCESS_RELAXED_ORDERING && access & IBV_ACCESS_REMOTE_ATOMIC),
         "an MR for atomics must not have relaxed ordering");
    RULE(access & IBV_ACCESS_LOCAL_WRITE ||
             !(access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)),
         "an MR for remote writes or atomics needs IBV_ACCESS_LOCAL_WRITE");
    if (access & IBV_ACCESS_ON_DEMAND && profile->lacks_odp) return FAIL(EOPNOTSUPP);
    struct ibv_mr *mr =
        REAL(ibv_reg_mr_iova2)(pd, addr, len, iova, access & ~IBV_ACCESS_RELAXED_ORDERING);
    if (mr) record("mr access=0x%x\n", access);
    return mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t len, int access) {
    return reg_mr(pd, addr, len, (uintptr_t)addr, access);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t len, uint64_t iova,
                               int access) {
    return reg_mr(pd, addr, len, iova, access);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t len, uint64_t iova,
                                unsigned access) {
    return reg_mr(pd, addr, len, iova, access);
}

/* Completion queues */

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    if (entries > device_attr(context).max_cqe) return FAIL(EINVAL);
    struct ibv_cq *cq = REAL(ibv_create_cq)(context, entries, cq_context, channel, vector);
    if (cq) record("cq %d\n", entries);
    return cq;
}

int ibv_resize_cq(struct ibv_cq *cq, int entries) {
    if (profile->lacks_resize_cq) return errno = EOPNOTSUPP;
    if (entries > device_attr(cq->context).max_cqe) return errno = EINVAL;
    int ret = REAL(ibv_resize_cq)(cq, entries);
    if (!ret) record("resize-cq %d\n", entries);
    return ret;
}

/* Calls that are the same for every driver */

#define FORWARD(type, name, parameters, ...) \
    type name parameters { return REAL(name)(__VA_ARGS__); }

FORWARD(const char *, ibv_wc_status_str, (enum ibv_wc_status status), status)
FORWARD(void, ibv_free_device_list, (struct ibv_device **list), list)
FORWARD(const char *, ibv_get_device_name, (struct ibv_device *device), device)
FORWARD(int, ibv_close_device, (struct ibv_context *context), context)
FORWARD(int, ibv_get_async_event, (struct ibv_context *context, struct ibv_async_event *event),
        context, event)
FORWARD(void, ibv_ack_async_event, (struct ibv_async_event *event), event)
FORWARD(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *context), context)
FORWARD(int, ibv_dealloc_pd, (struct ibv_pd *pd), pd)
FORWARD(int, ibv_dereg_mr, (struct ibv_mr *mr), mr)
FORWARD(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *context), context)
FORWARD(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *channel), channel)
FORWARD(int, ibv_destroy_cq, (struct ibv_cq *cq), cq)
FORWARD(int, ibv_get_cq_event,
        (struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context), channel, cq, context)
FORWARD(void, ibv_ack_cq_events, (struct ibv_cq *cq, unsigned count), cq, count)
