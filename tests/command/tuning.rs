//! The settings that choose a collective's algorithm, and the tuning file.

use std::{fs, path::Path};

use super::*;

const CLASS: &str = "barrier ranks=2 nodes=1 bytes=0";

fn barriers(variables: &[(&str, &str)], directory: &Path) -> Ended {
    let mut command = matchwire();
    command.args(["bench", "barrier"]).envs(variables.iter().copied()).current_dir(directory);
    Running::start(&mut command).finish()
}

#[test]
fn a_choice_is_stored_and_the_next_run_keeps_it() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("matchwire.tuning");
    let tune = || {
        let ended = barriers(&[("MATCHWIRE_TUNE", "yes")], directory.path());
        assert!(ended.status.success(), "{ended:?}");
        fs::read_to_string(&file).unwrap()
    };
    assert!(barriers(&[], directory.path()).status.success() && !file.exists());
    let text = tune();
    assert!(text.starts_with(&format!("matchwire tuning 1\n{CLASS}: ")), "{text}");
    // They cannot all be the fastest.
    for name in ["dissemination", "binomial", "flat"] {
        let stored = format!("matchwire tuning 1\n{CLASS}: {name}\n");
        fs::write(&file, &stored).unwrap();
        assert_eq!(tune(), stored);
    }
    fs::write(&file, format!("matchwire tuning 1\n{CLASS}: telepathy")).unwrap();
    assert_eq!(tune().matches(&format!("\n{CLASS}: ")).count(), 2);
}

#[test]
fn a_warm_up_finishes_the_tuning_of_a_slow_collective() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = matchwire();
    command.args(["bench", "allreduce", "1M", "--ranks", "3", "--warm-up", "256"]);
    let ended =
        Running::start(command.env("MATCHWIRE_TUNE", "yes").current_dir(&directory)).finish();
    let text = fs::read_to_string(directory.path().join("matchwire.tuning")).unwrap();
    assert!(text.contains("allreduce ranks=3 nodes=1 bytes=1048576: "), "{text} {ended:?}");
}

#[test]
fn a_file_that_cannot_be_read_is_an_error_and_one_that_cannot_be_written_a_warning() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("later"), "matchwire tuning 2\n").unwrap();
    for (path, succeeds, words) in
        [("later", false, "format version 2"), ("no/such/file", true, "cannot write the tuning")]
    {
        let variables = [("MATCHWIRE_TUNE", "yes"), ("MATCHWIRE_TUNING_FILE", path)];
        let ended = barriers(&variables, directory.path());
        assert!(ended.status.success() == succeeds && ended.stderr.contains(words), "{ended:?}");
    }
}

#[test]
fn the_algorithms_are_listed_on_request_and_after_a_bad_name() {
    let with = |value| barriers(&[("MATCHWIRE_COLL_ALLREDUCE", value)], Path::new("/"));
    let ended = with(" List");
    assert!(ended.status.success() && ended.stderr.matches("\n  ring ").count() == 1, "{ended:?}");
    assert!(with("Recursive-D").status.success());
    // The first starts two names, and the second belongs to other collectives.
    for value in ["re", "bruck"] {
        let Ended { status, stderr, .. } = with(value);
        assert!(!status.success() && stderr.contains("recursive_doubling binomial"), "{stderr}");
    }
}
