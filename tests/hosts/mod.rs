//! Jobs and services across hosts, which are network namespaces that each test makes for itself.

/// Makes each listed function a test that is given this many hosts.
macro_rules! on_hosts {
    ($($body:ident: $count:expr,)*) => {
        $(mod $body {
            #[test]
            fn tcp() {
                crate::hosts::lab::run(concat!(module_path!(), "::tcp"), $count, super::$body);
            }
        })*
    };
}

mod failures;
mod firewalls;
mod lab;
mod layouts;
mod one_machine;
mod settings;
mod wrong_hosts;
