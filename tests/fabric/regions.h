/* The part of strict.c that registers memory regions. */

static int mr_bind(struct fid *fid, struct fid *other, uint64_t flags) {
    struct mr *mr = (void *)fid;
    struct ep *ep = (void *)other;
    RULE(profile->mr_mode & FI_MR_ENDPOINT, "a region binds only with FI_MR_ENDPOINT");
    RULE(other->fclass == FI_CLASS_EP && ep->enabled && ep->domain == mr->domain,
         "FI_MR_ENDPOINT: a region binds to an enabled endpoint of its domain");
    RULE(!mr->ep && !mr->face.mem_desc && !flags, "FI_MR_ENDPOINT: bind once, with no flags");
    mr->ep = ep;
    return 0;
}

static void mr_enable(struct mr *mr) {
    mr->face.key = fi_mr_key(mr->real);
    /* An address of ours could be reused by a later region, and so revive a stale descriptor. */
    mr->face.mem_desc = (void *)~mr->face.key;
}

static int mr_control(struct fid *fid, int command, void *arg __attribute__((unused))) {
    struct mr *mr = (void *)fid;
    if (command != FI_ENABLE) return -FI_ENOSYS;
    RULE(mr->ep, "FI_MR_ENDPOINT: a region must be bound before it is enabled");
    mr_enable(mr);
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
    bool chooses_key = profile->mr_mode & FI_MR_PROV_KEY;
    for (int i = 0; ret == -FI_ENOKEY && i < (chooses_key ? 1 << TAG_BITS : 1); i++) {
        if (chooses_key) key = mr->base << TAG_BITS | ++domain->tag;
        ret = fi_mr_reg(domain->real, buf, len, access, 0, key, flags, &mr->real, NULL);
    }
    if (ret) return free(mr), ret;
    if (!(profile->mr_mode & FI_MR_ENDPOINT)) mr_enable(mr);
    domain->regions = mr;
    return *out = &mr->face, 0;
}
