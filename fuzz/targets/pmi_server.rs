//! Ranks' requests to `matchwire run`.

#![no_main]

#[allow(dead_code)]
#[path = "../../cli/src/run/pmi.rs"]
mod pmi;

const SIZE: usize = 3;

/// What the server asks of the launcher's module of this name, for a job of one node.
mod nodes {
    pub struct Layout;

    impl Layout {
        pub fn size(&self) -> usize {
            super::SIZE
        }

        pub fn mapping(&self) -> String {
            format!("(vector,(0,1,{}))", super::SIZE)
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let keeps_going = bytes.len() % 2 == 1;
    let mut server = pmi::Server::new(&nodes::Layout, Some([7; 32]), keeps_going);
    let mut unanswered = [0usize; SIZE];
    for (rank, line) in (0..SIZE).cycle().zip(String::from_utf8_lossy(bytes).lines()) {
        if line.is_empty() {
            server.depart(rank);
        } else if line == "end" {
            server.end_program(rank);
        } else if !matches!(server.request(rank, line), pmi::Effect::Abort(_) | pmi::Effect::Fail) {
            unanswered[rank] += 1;
        }
    }
    // One departure ends every barrier, unless the job keeps going.
    (0..if keeps_going { SIZE } else { 1 }).for_each(|rank| server.depart(rank));
    for (rank, answer) in server.answers {
        assert!(answer.starts_with("cmd=") && answer.find('\n') == Some(answer.len() - 1));
        unanswered[rank] -= 1;
    }
    assert_eq!(unanswered, [0; SIZE]);
});
