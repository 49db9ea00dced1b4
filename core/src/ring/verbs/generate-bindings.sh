#!/usr/bin/env bash
# Rewrites bindings.rs, cut to the names that the files beside it and the rdma ring use.
# Needs rustfmt, and Debian's bindgen, libclang-dev and libibverbs-dev.
set -euo pipefail
cd "$(dirname "$0")"

# Types that are only ever parts of others.
parts='_ibv_device_ops ibv_context_ops ibv_device_attr ibv_qp_cap ibv_ah_attr ibv_global_route
    ibv_gid ibv_mw_bind_info ibv_odp_caps ibv_tso_caps ibv_rss_caps ibv_packet_pacing_caps
    ibv_tm_caps ibv_cq_moderation_caps ibv_pci_atomic_caps ibv_flow_eth_filter
    ibv_flow_ipv4_filter ibv_flow_ipv6_filter ibv_flow_tcp_udp_filter ibv_rx_hash_conf'
used=$(grep -ohE '\w+' --exclude=bindings.rs ./*.rs ipoib/*.rs ../rdma/*.rs | sort -u)

bindgen /usr/include/infiniband/verbs.h --no-layout-tests --no-doc-comments --no-derive-debug \
    --no-prepend-enum-name --size_t-is-usize --ctypes-prefix ffi --no-rustfmt-bindings \
    --allowlist-type '(ibv|verbs)_.*' --allowlist-function '_?ibv_.*' --allowlist-var 'IBV_.*' |
    rustfmt --config max_width=1000,use_small_heuristics=Max |
    KEEP="$used $parts" perl -0777 -ne '
        my %keep = map { $_ => 1 } split " ", $ENV{KEEP};
        sub kept { $keep{$_[0] =~ s/__bindgen.*//r} }
        s/::std::option:://g;
        s/\b__(?:u|be)(\d+)\b/u$1/g;
        s/\bssize_t\b/isize/g;
        s/\bpthread_\w+/libc::$&/g;
        my %enum = /^pub type (\w+) = (ffi::\w+);/mg;
        s/(: |-> )(\w+)/$1 . ($enum{$2} || $2)/ge;
        # A pointer to what we never look into needs no type.
        s/(\*(?:mut|const) )(_*(?:ibv|verbs|compat)_\w+)/$1 . (kept($2) ? $2 : "ffi::c_void")/ge;
        # An operation that we never call only has to fill its place.
        s/pub (\w+): Option<.*>,/$keep{$1} ? $& : "pub $1: usize,"/ge;
        s/\bffi:://g;
        s/\bc_ushort\b/u16/g;
        s/\bc_ulonglong\b/u64/g;

        print "//! Parts of <infiniband/verbs.h>, from rdma-core (GPL-2.0 or the OpenIB.org BSD licence).\n";
        print "//! Written by generate-bindings.sh: do not edit.\n\n";
        print "#![allow(non_camel_case_types, non_snake_case)]\n\n";
        print "use std::ffi::{c_char, c_int, c_uint, c_void};\n\nuse zerocopy::FromZeros;\n\n";
        while (/^pub const (\w+):.*\n/mg) { print $& if $keep{$1} }
        print "\n";
        while (/^    pub fn (\w+)(.*)\n/mg) {
            print "pub type $1 = unsafe extern \"C\" fn$2\n" if $keep{$1};
        }
        while (/^pub (?:struct|union) (\w+) \{\n.*?^\}\n/msg) {
            my ($name, $item) = ($1, $&);
            next unless kept($name);
            # What the library makes, we never copy or zero.
            my $ours = $item !~ /pthread_|Option<|: ibv_context,|_ops,/;
            print "\n#[repr(C)]\n", $ours ? "#[derive(Clone, Copy, FromZeros)]\n" : "", $item;
        }
    ' >bindings.rs
