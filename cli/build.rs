//! Builds the MPI library as a shared object, for the command to carry inside itself.
//!
//! `cargo install` installs only programs, and stable Cargo cannot give a package another's shared object. So this runs
//! Cargo again, on a package of one line that has `matchwire-mpi` as its dependency. `PREBUILT_LIBMPI` names a file to
//! carry instead, such as an empty one for a build that is only checked.

use std::{env, fs, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

const MANIFEST: &str = r#"
[package]
name = "mpi"
edition = "2024"

[lib]
path = "lib.rs"
crate-type = ["cdylib"]

[dependencies]
matchwire-mpi = { path = ROOT, default-features = false }

[profile.release]
lto = true
codegen-units = 1

[profile.dev]
opt-level = 1
debug = false

[workspace]
"#;

fn variable(name: &str) -> Result<String> {
    env::var(name).with_context(|| format!("Cargo has not set {name}"))
}

/// Leaves a file that is right alone, so that Cargo finds nothing changed.
fn update(path: PathBuf, contents: &str) -> Result<()> {
    if !fs::read_to_string(&path).is_ok_and(|old| old == contents) {
        fs::write(path, contents)?;
    }
    Ok(())
}

/// Returns the path of the shared object.
fn build() -> Result<PathBuf> {
    let root = PathBuf::from(variable("DEP_MATCHWIRE_MPI_ROOT")?);
    // It is the same for every build in one target directory and profile, so a check and a test share the work.
    let package = scratch::path("matchwire-mpi");
    update(package.join("Cargo.toml"), &MANIFEST.replace("ROOT", &serde_json::to_string(&root)?))?;
    update(package.join("lib.rs"), "pub use matchwire_mpi::*;\n")?;
    // A published package has the versions that the command is built with, and a workspace has them one level up.
    let lock =
        ["Cargo.lock", "../Cargo.lock"].into_iter().map(PathBuf::from).find(|path| path.exists());
    if let Some(lock) = lock {
        fs::write(package.join("Cargo.lock"), fs::read(&lock)?)?;
        println!("cargo::rerun-if-changed={}", lock.display());
    }

    let profile = variable("PROFILE")?;
    let target = variable("TARGET")?;
    let own = variable("CARGO_CFG_FEATURE")?;
    let providers = own.split_terminator(',').filter(|&feature| feature != "default");
    let features = Vec::from_iter(
        providers.chain(["library"]).map(|feature| format!("matchwire-mpi/{feature}")),
    );
    let mut cargo = Command::new(variable("CARGO")?);
    cargo.args(["rustc", "--quiet", "--target", &target, "--features", &features.join(",")]);
    cargo.args((profile == "release").then_some("--release"));
    cargo
        .arg("--manifest-path")
        .arg(package.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(package.join("target"));
    // Its exit handlers must outlive a `dlclose`.
    cargo.args(["--", "-Clink-arg=-Wl,-soname,libmpi.so.12,-z,nodelete"]);
    // The first is Clippy's, and the second would have this build wait for the lock of the one that runs it.
    cargo
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env("CARGO_BUILD_BUILD_DIR", package.join("target"));
    ensure!(cargo.status()?.success(), "the MPI library could not be built");

    let built = package.join("target").join(target).join(profile);
    let sources = fs::read_to_string(built.join("libmpi.d"))?.replace("\\ ", "\0");
    for source in sources.split_whitespace().skip(1).map(|word| word.replace('\0', " ")) {
        // What this script has written is newer than its start, and would have it run every time.
        if !PathBuf::from(&source).starts_with(&package) {
            println!("cargo::rerun-if-changed={source}");
        }
    }
    Ok(built.join("libmpi.so"))
}

fn main() -> Result<()> {
    println!("cargo::rerun-if-env-changed=PREBUILT_LIBMPI");
    let path = env::var_os("PREBUILT_LIBMPI").map_or_else(build, |path| Ok(path.into()))?;
    let library = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    println!("cargo::rustc-env=MPI_HEADER={}", variable("DEP_MATCHWIRE_MPI_HEADER")?);
    println!("cargo::rustc-env=MPI_LIBRARY_HASH={}", &blake3::hash(&library).to_hex()[..16]);
    Ok(fs::write(PathBuf::from(variable("OUT_DIR")?).join("libmpi.so"), library)?)
}
