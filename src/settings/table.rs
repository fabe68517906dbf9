//! The one table of settings.

use std::num::{NonZeroU8, NonZeroU16};

use matchwire_core::setup::{Kind, WaitMode};
use matchwire_transport::wireup::{Filter, Ports, Secret};
use signal_hook::consts::{SIGUSR1, SIGUSR2};

use super::{
    PMIX_LIBRARY, Setting,
    syntax::{SIZE, TIME, is_off, or_auto, ports, ranks, size, switch, time},
};

macro_rules! algorithm_of {
    ($kind:ident, $name:literal) => {
        Setting {
            name: concat!("coll_", $name),
            default: "auto",
            accepts: Kind::$kind.choices(),
            meaning: concat!("The algorithm of `", $name, "`, wherever that applies."),
            apply: |values, text| values.config.collectives.set(Kind::$kind, text),
        }
    };
}

/// Every setting. Each is given by [`Builder::set`](crate::Builder::set), or else by the variable
/// `MATCHWIRE_` followed by its name in capitals.
pub const SETTINGS: &[Setting] = &[
    Setting {
        name: "provider",
        default: "auto",
        accepts: "auto, shm, verbs, tcp, fabric, or fabric:NAME, such as fabric:efa",
        meaning: "The only provider to use. One that is unavailable is an error.",
        apply: |values, text| {
            let text = text.to_lowercase().replace(char::is_whitespace, "");
            let inner = text.strip_prefix("fabric:");
            values.network.fabric_provider = inner.map(str::to_owned);
            values.provider =
                Some(inner.map_or(&*text, |_| "fabric").to_owned()).filter(|name| name != "auto");
            (!inner.unwrap_or(&text).is_empty()).then_some(())
        },
    },
    Setting {
        name: "eager_limit",
        default: "16 KiB",
        accepts: SIZE,
        meaning: "The longest message that is sent without waiting for its receive.",
        apply: |values, text| size(text).map(|bytes| values.config.eager_limit = bytes),
    },
    Setting {
        name: "unexpected_budget",
        default: "64 MiB",
        accepts: SIZE,
        meaning: "The memory for messages that arrive before their receive, from all peers together.",
        apply: |values, text| size(text).map(|bytes| values.config.unexpected_budget = bytes),
    },
    Setting {
        name: "register_from",
        default: "auto",
        accepts: "auto, or a size, such as 256 KiB",
        meaning: "The shortest transfer for which RDMA registers ordinary memory, and does not copy it. auto measures both costs.",
        apply: |values, text| {
            let is_auto = text.eq_ignore_ascii_case("auto");
            values.config.register_from = if is_auto { None } else { Some(size(text)?) };
            Some(())
        },
    },
    Setting {
        name: "wait",
        default: "auto",
        accepts: "auto, spin or sleep",
        meaning: "How a wait passes the time. auto spins, then yields, then sleeps.",
        apply: |values, text| {
            values.config.wait = match &*text.to_lowercase() {
                "auto" => WaitMode::Auto,
                "spin" => WaitMode::Spin,
                "sleep" => WaitMode::Sleep,
                _ => return None,
            };
            Some(())
        },
    },
    Setting {
        name: "one_sided",
        default: "auto",
        accepts: "auto or emulated",
        meaning: "With emulated, accesses to a peer's segments go by messages even where they could be direct.",
        apply: |values, text| {
            let choice =
                ["auto", "emulated"].iter().position(|choice| choice.eq_ignore_ascii_case(text));
            choice.map(|choice| values.config.emulate_one_sided = choice == 1)
        },
    },
    Setting {
        name: "max_pending",
        default: "4096",
        accepts: "a number from 1 up, such as 256 or 4k",
        meaning: "The most one-sided operations under way at once. Beyond it a scope waits, and a post is refused.",
        apply: |values, text| size(text).filter(|&n| n > 0).map(|n| values.config.max_pending = n),
    },
    Setting {
        name: "grace",
        default: "100ms",
        accepts: TIME,
        meaning: "How long past its deadline a call lets a transfer go on, while that keeps moving.",
        apply: |values, text| time(text).map(|time| values.config.grace = time),
    },
    Setting {
        name: "linger",
        default: "10s",
        accepts: TIME,
        meaning: "How long a dropped endpoint or an exiting process waits for peers outside its job.",
        apply: |values, text| time(text).map(|time| values.config.linger = time),
    },
    Setting {
        name: "node",
        default: "auto",
        accepts: "auto, or any name",
        meaning: "The node that this rank plays, by default the launcher's. Ranks on one machine with different names do not share memory.",
        apply: |values, text| or_auto(text).map(|name| values.node = name),
    },
    Setting {
        name: "secret",
        default: "random",
        accepts: "random, or any text",
        meaning: "What a peer must know to connect. A random one is known only to the ranks of the job.",
        apply: |values, text| {
            values.secret =
                (!text.eq_ignore_ascii_case("random")).then(|| Secret::new(text.as_bytes()));
            Some(())
        },
    },
    Setting {
        name: "statistics",
        default: "no",
        accepts: "yes or no",
        meaning: "Whether an endpoint prints its counters when it closes.",
        apply: |values, text| switch(text).map(|on| values.config.prints_statistics = on),
    },
    Setting {
        name: "stall",
        default: "never",
        accepts: "never, or a time with its unit, such as 30s",
        meaning: "How long one blocking wait may last before the endpoint prints a stall report.",
        apply: |values, text| {
            let stall = if is_off(text) { None } else { Some(time(text)?) };
            values.config.stall = stall.filter(|time| !time.is_zero());
            Some(())
        },
    },
    Setting {
        name: "report_signal",
        default: "none",
        accepts: "none, USR1 or USR2",
        meaning: "The signal on which an endpoint prints a stall report.",
        apply: |values, text| {
            values.report_signal = match text.to_uppercase().trim_start_matches("SIG") {
                "USR1" => Some(SIGUSR1),
                "USR2" => Some(SIGUSR2),
                other => is_off(other).then_some(None)?,
            };
            Some(())
        },
    },
    Setting {
        name: "trace",
        default: "none",
        accepts: "none, or the path of a file",
        meaning: "The file to which an endpoint adds a trace of its operations when it closes.",
        apply: |values, text| {
            values.trace = (!is_off(text)).then(|| text.into());
            values.config.traces = values.trace.is_some();
            // A switch is no file's name.
            (!text.is_empty() && switch(text) != Some(true)).then_some(())
        },
    },
    Setting {
        name: "hold",
        default: "none",
        accepts: "none, all, or ranks, such as 0, 3, 8-11",
        meaning: "The ranks that stop in `init` until a debugger has attached, or they are sent SIGCONT.",
        apply: |values, text| ranks(text).map(|ranks| values.held_ranks = ranks),
    },
    Setting {
        name: "pmix_library",
        default: PMIX_LIBRARY,
        accepts: "a library's name or path",
        meaning: "The library through which to reach a PMIx launcher.",
        apply: |values, text| (!text.is_empty()).then(|| values.pmix_library = text.into()),
    },
    Setting {
        name: "join_timeout",
        default: "5min",
        accepts: "a time above 0 with its unit, such as 30s or 1h",
        meaning: "How long the nodes of `matchwire run`, ranks that have no PMI, or a script's later programs under PMIx wait for each other to start.",
        apply: |values, text| {
            time(text).filter(|time| !time.is_zero()).map(|time| values.join_timeout = time)
        },
    },
    Setting {
        name: "join_port",
        default: "auto",
        accepts: "auto, or a port from 1 to 65535",
        meaning: "The port of `MASTER_ADDR` at which ranks that have no PMI meet. auto derives it from `MASTER_PORT`.",
        apply: |values, text| {
            or_auto::<NonZeroU16>(text).map(|port| values.join_port = port.map(NonZeroU16::get))
        },
    },
    Setting {
        name: "device",
        default: "auto",
        accepts: "auto, or the names of RDMA devices, such as mlx5_0,mlx5_1",
        meaning: "The RDMA devices to use, of which the first carries messages in order, or libfabric's domain.",
        apply: |values, text| {
            let list: String = or_auto(text)?.unwrap_or_default();
            values.network.devices =
                list.split([',', ' ']).filter(|name| !name.is_empty()).map(str::to_owned).collect();
            (list.is_empty() || !values.network.devices.is_empty()).then_some(())
        },
    },
    Setting {
        name: "interface",
        default: "auto",
        accepts: "auto, or a list of interfaces, patterns and subnets, such as eth0,eno* or ^docker0 or 10.9.0.0/24",
        meaning: "The network interfaces whose addresses are listened on and connected from, the most wanted first.",
        apply: |values, text| {
            Filter::parse(text, true).map(|list| values.network.selection.interface = list)
        },
    },
    Setting {
        name: "address",
        default: "auto",
        accepts: "auto, or a list of addresses, patterns and subnets, such as 10.9.0.0/24,fd00::1 or ^172.17.*",
        meaning: "The addresses to listen on and connect from, the most wanted first. They also decide a RoCE port and GID.",
        apply: |values, text| {
            Filter::parse(text, false).map(|list| values.network.selection.address = list)
        },
    },
    Setting {
        name: "tcp_ports",
        default: "any",
        accepts: "any, or ports from 1 to 65535, such as 7000-7100",
        meaning: "The TCP ports to listen at. Each endpoint of a machine that listens takes one.",
        apply: |values, text| ports(text).map(|ports| values.network.tcp_ports = Ports(ports)),
    },
    Setting {
        name: "keepalive",
        default: "10s",
        accepts: "a time from 1s to 1h",
        meaning: "The longest that a peer's machine may be silent before the peer is lost, or a dial fails.",
        apply: |values, text| {
            time(text)
                .filter(|time| (1..=3600).contains(&time.as_secs()))
                .map(|time| values.network.keepalive = time)
        },
    },
    Setting {
        name: "port",
        default: "auto",
        accepts: "auto, or a port's number, from 1",
        meaning: "The port of that device.",
        apply: |values, text| {
            or_auto::<NonZeroU8>(text).map(|port| values.network.port = port.map(NonZeroU8::get))
        },
    },
    Setting {
        name: "traffic_class",
        default: "0",
        accepts: "a number from 0 to 255",
        meaning: "The type of service of RDMA packets: the DSCP times 4, plus the ECN bits.",
        apply: |values, text| text.parse().ok().map(|class| values.network.traffic_class = class),
    },
    Setting {
        name: "service_level",
        default: "0",
        accepts: "a number from 0 to 15",
        meaning: "The service level (SL) of RDMA packets, which chooses their virtual lane or their VLAN priority.",
        apply: |values, text| {
            text.parse()
                .ok()
                .filter(|&level| level < 16)
                .map(|level| values.network.service_level = level)
        },
    },
    Setting {
        name: "partition_key",
        default: "auto",
        accepts: "auto, or a P_Key in hexadecimal, such as 0x8001",
        meaning: "The InfiniBand partition to use. auto takes the default one if it can, or else the lowest.",
        apply: |values, text| {
            let pkey = |text: String| {
                let pkey = u16::from_str_radix(text.to_lowercase().strip_prefix("0x")?, 16).ok();
                pkey.filter(|pkey| pkey & 0x7fff != 0)
            };
            values.network.partition_key =
                or_auto(text)?.map_or(Some(None), |text| pkey(text).map(Some))?;
            Some(())
        },
    },
    Setting {
        name: "gid_index",
        default: "auto",
        accepts: "auto, or a number from 0 to 255",
        meaning: "The entry of a RoCE port's GID table to send from.",
        apply: |values, text| or_auto(text).map(|index| values.network.gid_index = index),
    },
    Setting {
        name: "relaxed_ordering",
        default: "yes",
        accepts: "yes or no",
        meaning: "Whether an RDMA device may reorder its writes of a message to memory. It never may for a segment.",
        apply: |values, text| switch(text).map(|on| values.network.relaxes_ordering = on),
    },
    Setting {
        name: "verbs_inline",
        default: "256",
        accepts: "a size from 0 to 4k",
        meaning: "The longest send that is copied into its work request, if the device allows as much.",
        apply: |values, text| size(text).filter(|&n| n <= 4096).map(|n| values.network.inline = n),
    },
    Setting {
        name: "verbs_depth",
        default: "64",
        accepts: "a number from 4 to 4096",
        meaning: "The length of each connection's send queue, and the most frames that it has in flight.",
        apply: |values, text| {
            size(text).filter(|n| (4..=4096).contains(n)).map(|n| values.network.depth = n)
        },
    },
    Setting {
        name: "verbs_srq",
        default: "yes",
        accepts: "yes or no",
        meaning: "Whether connections share a receive queue, where the device has one.",
        apply: |values, text| switch(text).map(|on| values.network.uses_srq = on),
    },
    Setting {
        name: "reproducible",
        default: "no",
        accepts: "yes or no",
        meaning: "Whether reductions give the same bits in every run, wherever the ranks are. They are then not tuned.",
        apply: |values, text| switch(text).map(|on| values.config.collectives.is_reproducible = on),
    },
    Setting {
        name: "tune",
        default: "no",
        accepts: "yes or no",
        meaning: "Whether a group's first collectives of each size try every algorithm, and keep the fastest.",
        apply: |values, text| switch(text).map(|on| values.config.collectives.tunes = on),
    },
    Setting {
        name: "tuning_file",
        default: "matchwire.tuning",
        accepts: "a path",
        meaning: "Where tuning keeps its results for later runs.",
        apply: |values, text| (!text.is_empty()).then(|| values.tuning_file = text.into()),
    },
    algorithm_of!(Barrier, "barrier"),
    algorithm_of!(Broadcast, "broadcast"),
    algorithm_of!(Reduce, "reduce"),
    algorithm_of!(Allreduce, "allreduce"),
    algorithm_of!(ReduceScatter, "reduce_scatter"),
    algorithm_of!(Scan, "scan"),
    algorithm_of!(Gather, "gather"),
    algorithm_of!(Scatter, "scatter"),
    algorithm_of!(Allgather, "allgather"),
    algorithm_of!(Alltoall, "alltoall"),
];
