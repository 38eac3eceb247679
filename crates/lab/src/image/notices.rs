//! The licence notices of the files that an image takes from this machine.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::layer::Layer;
use crate::error::Context;
use crate::{Result, files, tools};

/// Debian's notices refer to the full texts here.
const COMMON: &str = "/usr/share/common-licenses";

/// Adds the notices of the packages that own what `layer` has copied, under their own paths.
pub fn add(layer: &mut Layer) -> Result<()> {
    let mut sources = BTreeSet::new();
    for source in layer.sources() {
        // A package may know a file by its link, or by its path from before /usr was merged.
        let real = source.canonicalize().unwrap_or_else(|_| source.into());
        let unmerged = real.strip_prefix("/usr").map(|it| Path::new("/").join(it));
        sources.extend(unmerged.into_iter().chain([source.into(), real]));
    }
    for notice in of_packages(&sources)? {
        if notice.is_file() {
            layer.data(&notice, files::read(&notice)?);
        }
    }
    Ok(())
}

fn of_packages(sources: &BTreeSet<PathBuf>) -> Result<BTreeSet<PathBuf>> {
    // Each tool fails if a file has no package, and still answers for the others.
    let ask = |program: &str, arguments: &[&str]| {
        let Ok(mut command) = tools::command(program) else {
            return Ok(String::new());
        };
        let output = command.args(arguments).args(sources).output();
        let output = output.could_not(format_args!("run {program}"))?;
        Result::Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let mut notices = debian_notices(&ask("dpkg-query", &["--search"])?);
    let common = Path::new(COMMON).read_dir().into_iter().flatten().flatten();
    notices.extend(common.map(|entry| entry.path()));
    let listed = ask("rpm", &["--query", "--licensefiles", "--file"])?;
    let listed = listed.lines().filter(|line| line.starts_with('/'));
    notices.extend(listed.map(PathBuf::from));
    Ok(notices)
}

/// From lines such as `libc6:amd64, other: /lib/libc.so.6`.
fn debian_notices(listing: &str) -> BTreeSet<PathBuf> {
    let lines = listing.lines().filter(|line| !line.contains("diversion "));
    let owners = lines.filter_map(|line| Some(line.split_once(": ")?.0));
    let packages = owners.flat_map(|owners| owners.split(", "));
    let names = packages.filter_map(|package| package.split(':').next());
    names
        .map(|name| format!("/usr/share/doc/{name}/copyright").into())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_owner_of_a_file_gives_its_notice() {
        let listing = "libc6:amd64, b: /lib/c.so\ndiversion by x from: /lib/c.so\nb: /bin/b";
        let expected = ["libc6", "b"].map(|name| format!("/usr/share/doc/{name}/copyright").into());
        assert_eq!(debian_notices(listing), expected.into());
    }
}
