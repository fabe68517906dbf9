/* The part of strict.c that answers fi_getinfo, and finds the real provider's fi_info again. */

/* A fid_nic in one allocation. The real fi_dupinfo and fi_freeinfo call its own operations. */
struct nic {
    struct fid_nic face;
    struct fi_device_attr device;
    struct fi_bus_attr bus;
    struct fi_link_attr link;
};

static struct fid_nic *nic_copy(const struct nic *from) {
    struct nic *nic = malloc(sizeof *nic);
    RULE(nic, "out of memory");
    *nic = *from;
    nic->face.device_attr = &nic->device;
    nic->face.bus_attr = &nic->bus;
    nic->face.link_attr = &nic->link;
    return &nic->face;
}

static int nic_control(struct fid *fid, int command, void *arg) {
    if (command != FI_DUP) return -FI_ENOSYS;
    *(struct fid_nic **)arg = nic_copy((void *)fid);
    return 0;
}

static int nic_close(struct fid *fid) { return free(fid), 0; }

static struct fid_nic *nic_of(const struct device *device) {
    static struct fi_ops base = OPS(fi_ops, .close = nic_close, .control = nic_control);
    return nic_copy(&(struct nic){
        .face.fid = { .fclass = FI_CLASS_NIC, .ops = &base },
        .device.name = (char *)device->name,
        .bus = { .bus_type = FI_BUS_PCI, .attr.pci.bus_id = device->bus },
        .link = { .speed = profile->speed, .state = FI_LINK_UP },
    });
}

static void set_modes(struct fi_info *info, uint64_t mode, int mr_mode) {
    info->mode = info->tx_attr->mode = info->rx_attr->mode = mode;
    info->domain_attr->mr_mode = mr_mode;
}

static void set_name(char **name, const char *text) {
    free(*name);
    *name = strdup(text);
}

static struct fi_info *copy_of(const struct fi_info *info) {
    struct fi_info *copy = REAL(fi_dupinfo)(info);
    RULE(copy, "out of memory");
    RULE(copy->tx_attr && copy->rx_attr, "an fi_info must come from fi_dupinfo or fi_getinfo");
    return copy;
}

/* A copy for the real provider, which must use offsets, requested keys and no descriptors. */
static struct fi_info *lenient(const struct fi_info *info) {
    struct fi_info *copy = copy_of(info);
    set_modes(copy, 0, 0);
    return copy;
}

/* The real provider that carries every domain of a named profile. */
static struct fi_info *loopback(uint32_t version) {
    struct fi_info *hints = copy_of(NULL), *list = NULL;
    hints->caps = FI_MSG | FI_RMA | FI_ATOMIC;
    hints->addr_format = FI_SOCKADDR_IN;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->size = hints->rx_attr->size = MAX_DEPTH;
    hints->tx_attr->inject_size = profile->inject_size;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    set_name(&hints->fabric_attr->prov_name, "tcp;ofi_rxm");
    RULE(!REAL(fi_getinfo)(version, "127.0.0.1", NULL, FI_SOURCE, hints, &list),
         "a profile needs the real tcp provider on loopback");
    struct fi_info *info = lenient(list);
    REAL(fi_freeinfo)(hints);
    REAL(fi_freeinfo)(list);
    return info;
}

static bool is_profile(const char *provider) {
    return profile->name && provider && !strcasecmp(provider, profile->name);
}

static bool accepts_modes(const struct fi_info *hints) {
    int mr_mode = profile->mr_mode & ~MR_SCALABLE;
    if (!hints) return profile->name;
    return !(profile->mode & FI_CONTEXT2 & ~hints->mode) &&
           !(mr_mode & ~(hints->domain_attr ? hints->domain_attr->mr_mode : 0));
}

static void set_limits(struct fi_info *info, uint64_t msg_order) {
    struct fi_tx_attr *tx = info->tx_attr;
    struct fi_rx_attr *rx = info->rx_attr;
    struct fi_ep_attr *ep = info->ep_attr;
    struct fi_domain_attr *domain = info->domain_attr;
    set_modes(info, profile->mode, profile->mr_mode);
    tx->inject_size = profile->inject_size;
    tx->size = rx->size = profile->depth;
    tx->iov_limit = rx->iov_limit = profile->iov_limit;
    tx->rma_iov_limit = 1;
    tx->msg_order = rx->msg_order = msg_order;
    tx->comp_order = rx->comp_order = 0;
    ep->max_msg_size = profile->max_msg_size;
    ep->max_order_raw_size = ep->max_order_war_size = ep->max_order_waw_size =
        profile->max_order_size;
    domain->cq_data_size = profile->cq_data_size;
    domain->mr_key_size = 8;
    domain->control_progress = domain->data_progress = FI_PROGRESS_MANUAL;
}

/* Writes the named profile's domains that suit the hints to a list, and returns the list's end. */
static struct fi_info **offer(uint32_t version, const struct fi_info *hints, struct fi_info **end) {
    uint64_t order = hints && hints->tx_attr ? hints->tx_attr->msg_order : 0;
    const char *wanted = hints && hints->domain_attr ? hints->domain_attr->name : NULL;
    if (!accepts_modes(hints) || order & ~profile->msg_order) return end;
    if (hints && hints->addr_format && hints->addr_format != profile->addr_format) return end;
    struct fi_info *real = loopback(version);
    for (size_t i = 0; i < MAX_DOMAINS && profile->devices[i].domain; i++) {
        const struct device *device = &profile->devices[i];
        if (wanted && strcmp(wanted, device->domain)) continue;
        struct fi_info *info = *end = copy_of(real);
        end = &info->next;
        set_limits(info, hints && profile->orders_on_request ? order : profile->msg_order);
        if (hints && hints->tx_attr) info->tx_attr->op_flags = hints->tx_attr->op_flags;
        set_name(&info->fabric_attr->prov_name, profile->name);
        set_name(&info->fabric_attr->name, profile->name);
        set_name(&info->domain_attr->name, device->domain);
        info->fabric_attr->prov_version = profile->version;
        info->ep_attr->protocol = profile->protocol;
        info->addr_format = profile->addr_format;
        free(info->src_addr);
        info->src_addr = NULL;
        info->src_addrlen = 0;
        if (info->nic) fi_close(&info->nic->fid);
        info->nic = device->name ? nic_of(device) : NULL;
    }
    REAL(fi_freeinfo)(real);
    return end;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **out) {
    record("getinfo\n");
    *out = NULL;
    if (profile->name) {
        /* The real providers follow the profile's domains, unchanged. */
        const char *wanted = hints && hints->fabric_attr ? hints->fabric_attr->prov_name : NULL;
        struct fi_info **end = !wanted || is_profile(wanted) ? offer(version, hints, out) : out;
        if (!is_profile(wanted) && REAL(fi_getinfo)(version, node, service, flags, hints, end))
            *end = NULL;
        return *out ? 0 : -FI_ENODATA;
    }
    if (!accepts_modes(hints)) return -FI_ENODATA;
    struct fi_info *asked = lenient(hints);
    int ret = REAL(fi_getinfo)(version, node, service, flags, asked, out);
    REAL(fi_freeinfo)(asked);
    for (struct fi_info *info = ret ? NULL : *out; info; info = info->next) set_limits(info, 0);
    return ret;
}

void fi_freeinfo(struct fi_info *info) { REAL(fi_freeinfo)(info); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL(fi_dupinfo)(info); }
