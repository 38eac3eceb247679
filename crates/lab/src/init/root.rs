//! A host's root: a folder of its own for a disk, with the machine's programs read-only.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{chdir, pivot_root};

use super::{DAEMONS, PROGRAMS, Spec};
use crate::cgroup::{self, Cgroup};
use crate::error::Context;
use crate::{Result, files};

const SHARED: [&str; 12] = [
    "usr",
    "bin",
    "sbin",
    "lib",
    "lib64",
    "etc/alternatives",
    "etc/iproute2",
    "etc/ld.so.cache",
    "etc/passwd",
    "etc/group",
    "etc/protocols",
    "etc/services",
];

/// kubelet writes these machine-wide settings unless they already have these values.
const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

/// Name, major and minor. kubelet insists on a `kmsg`, and is content with the null device.
const DEVICES: [(&str, u64, u64); 8] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
    ("net/tun", 10, 200),
    ("kmsg", 1, 3),
];

/// Mounts everything under `root` and makes it the root of the calling mount namespace.
pub fn enter(root: &Path, spec: &Spec) -> Result<()> {
    // First, so that none of what follows reaches the machine.
    change(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    bind(root, root)?;

    for name in SHARED {
        let source = Path::new("/").join(name);
        if source.exists() {
            bind_read_only(&source, &root.join(name))?;
        }
    }
    for (name, source) in &spec.programs {
        bind_read_only(source, &root.join(PROGRAMS).join(name))?;
    }

    fresh("tmpfs", &root.join("run"), "mode=755")?;
    fresh("tmpfs", &root.join("tmp"), "mode=1777")?;
    files::create_dir(root.join(DAEMONS))?;
    files::create_dir(root.join("var/log"))?;
    // Relative, so that it also leads to the right place from outside the host.
    files::symlink("../run", &root.join("var/run"))?;
    devices(&root.join("dev"))?;
    proc(root)?;
    fresh("sysfs", &root.join("sys"), "")?;
    make_read_only(&root.join("sys"))?;
    fresh("bpf", &root.join("sys/fs/bpf"), "mode=700")?;
    cgroups(root, &spec.cgroup)?;

    chdir(root)
        .and_then(|()| pivot_root(".", "."))
        .and_then(|()| umount2(".", MntFlags::MNT_DETACH))
        .and_then(|()| chdir("/"))
        .could_not("change the root")?;
    // Pods' bidirectional mounts need it.
    change(Path::new("/"), MsFlags::MS_REC | MsFlags::MS_SHARED)
}

fn devices(dev: &Path) -> Result<()> {
    fresh("tmpfs", dev, "mode=755")?;
    files::create_dir(dev.join("net"))?;
    for (name, major, minor) in DEVICES {
        let (path, action) = (dev.join(name), format!("make /dev/{name}"));
        mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(major, minor)).could_not(&action)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666)).could_not(&action)?;
    }
    fresh("devpts", &dev.join("pts"), "newinstance,ptmxmode=0666")?;
    fresh("tmpfs", &dev.join("shm"), "mode=1777")?;
    for (name, target) in [
        ("ptmx", "pts/ptmx"),
        ("fd", "/proc/self/fd"),
        ("stdin", "fd/0"),
        ("stdout", "fd/1"),
        ("stderr", "fd/2"),
    ] {
        files::symlink(target, &dev.join(name))?;
    }
    Ok(())
}

fn proc(root: &Path) -> Result<()> {
    fresh("proc", &root.join("proc"), "")?;
    // With a boot ID of its own, a Node's reboot looks like one to Kubernetes.
    let boot_id = files::read_text("/proc/sys/kernel/random/uuid")?;
    let boot_id = ("kernel/random/boot_id", boot_id.trim());
    for (name, value) in KUBELET_SYSCTLS.into_iter().chain([boot_id]) {
        let real = root.join("proc/sys").join(name);
        if real.exists() {
            let stand_in = root.join("run/sysctl").join(name);
            files::write(&stand_in, format!("{value}\n"))?;
            bind(&stand_in, &real)?;
        }
    }
    Ok(())
}

/// Mounts the machine's hierarchies again. The cgroup namespace roots them at the host's group.
fn cgroups(root: &Path, group: &Cgroup) -> Result<()> {
    let inside = |path: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
    let top = inside(Path::new(cgroup::ROOT));
    if group
        .branches()
        .iter()
        .all(|branch| inside(&branch.mount_point) != top)
    {
        fresh("tmpfs", &top, "mode=755")?;
    }
    for branch in group.branches() {
        let target = inside(&branch.mount_point);
        let Some(controllers) = &branch.controllers else {
            fresh("cgroup2", &target, "")?;
            continue;
        };
        fresh("cgroup", &target, controllers)?;
        if controllers.contains(',') {
            for name in controllers
                .split(',')
                .filter(|name| !top.join(name).exists())
            {
                files::symlink(&branch.mount_point, &top.join(name))?;
            }
        }
    }
    Ok(())
}

fn fresh(kind: &str, target: &Path, options: &str) -> Result<()> {
    files::create_dir(target)?;
    mount(
        Some(kind),
        target,
        Some(kind),
        MsFlags::empty(),
        Some(options),
    )
    .could_not(format_args!("mount {kind} on {}", target.display()))
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    if source.is_dir() {
        files::create_dir(target)?;
    } else if !target.exists() {
        files::write(target, "")?;
    }
    mount(
        Some(source),
        target,
        None::<&str>,
        MsFlags::MS_BIND | MsFlags::MS_REC,
        None::<&str>,
    )
    .could_not(format_args!(
        "bind {} to {}",
        source.display(),
        target.display()
    ))
}

fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
    bind(source, target)?;
    make_read_only(target)
}

fn make_read_only(target: &Path) -> Result<()> {
    change(
        target,
        MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY,
    )
}

fn change(target: &Path, flags: MsFlags) -> Result<()> {
    mount(None::<&str>, target, None::<&str>, flags, None::<&str>)
        .could_not(format_args!("change the mount at {}", target.display()))
}
