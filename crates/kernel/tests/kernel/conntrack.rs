use marline_kernel::conntrack;
use nix::sched::{CloneFlags, unshare};

use crate::{sealed, sh};

/// The table's size is the whole machine's, so plain files stand in for the settings.
#[test]
fn the_table_grows_only_where_it_is_smaller_and_may_be_changed() {
    sealed(async || {
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        sh("mount --make-rprivate /; mount -t tmpfs settings /proc/sys/net/netfilter");
        for (buckets, max, mode, entries, expected) in [
            (8192, 8192, 644, Some(131_072), "32768\n131072\n"),
            (262_144, 262_144, 644, Some(131_072), "262144\n262144\n"),
            (8192, 0, 644, Some(131_072), "32768\n0\n"),
            (8192, 8192, 644, None, "8192\n8192\n"),
            (8192, 8192, 444, Some(131_072), "8192\n8192\n"),
        ] {
            let there = |script: &str| sh(&format!("cd /proc/sys/net/netfilter; {script}"));
            there(&format!("echo {buckets} >nf_conntrack_buckets; echo {max} >nf_conntrack_max; chmod {mode} *"));
            conntrack::tune(entries).unwrap();
            assert_eq!(there("awk 1 nf_conntrack_buckets nf_conntrack_max"), expected);
        }
    });
}
