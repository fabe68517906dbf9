//! Reads `interface.txt`, whose opening comment describes its syntax.

use crate::kinds::Parameter;

#[derive(Default)]
pub struct Table {
    pub declarations: Vec<String>,
    pub constants: Vec<Constant>,
    pub calls: Vec<Call>,
}

pub struct Constant {
    pub name: String,
    pub c_type: String,
    pub value: String,
}

/// One function of the interface.
#[derive(Clone)]
pub struct Call {
    pub name: String,
    /// Absent if the table does not give them.
    pub parameters: Option<Vec<Parameter>>,
    pub is_variadic: bool,
    /// The C type that it returns, if that is not an error code.
    pub returns: Option<String>,
    pub takes_lock: bool,
    /// The function that is tried first.
    pub direct: Option<String>,
    pub body: Body,
}

#[derive(Clone)]
pub enum Body {
    Function { path: String, first_arguments: String, form: Form },
    Refused { class: String },
    Absent { reason: String },
}

/// What is done with the collective that a function returns.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    NoCollective,
    Blocking,
    Nonblocking,
    Persistent,
}

fn with_prefix(name: &str) -> String {
    if name.starts_with("MPI") { name.to_owned() } else { format!("MPI_{name}") }
}

pub fn parse(text: &str) -> Table {
    let mut table = Table::default();
    let mut section = "";
    let mut subject = "";
    for line in
        text.lines().filter(|line| !line.is_empty() && *line != "#" && !line.starts_with("# "))
    {
        if let Some(heading) = line.strip_prefix('[').and_then(|line| line.strip_suffix(']')) {
            (section, subject) = heading.split_once(' ').unwrap_or((heading, ""));
            continue;
        }
        match section {
            "declarations" => table.declarations.push(line.to_owned()),
            "constants" => table.constants.extend(line.split(' ').map(|word| {
                let (name, value) = word.split_once('=').expect("a constant has a value");
                Constant {
                    name: with_prefix(name),
                    c_type: subject.to_owned(),
                    value: value.to_owned(),
                }
            })),
            _ => table.calls.extend(parse_calls(line, section, subject)),
        }
    }
    table
}

fn split_off<'a>(text: &'a str, separator: &str) -> (&'a str, Option<&'a str>) {
    text.split_once(separator).map_or((text, None), |(before, after)| (before, Some(after)))
}

/// Every function that one line stands for.
fn parse_calls(line: &str, section: &str, subject: &str) -> Vec<Call> {
    let (line, target) = split_off(line, " = ");
    let (line, returns) = split_off(line, " -> ");
    let (names, list) = split_off(line, " (");
    let list = list.map(|list| list.trim_end_matches(')'));
    let is_variadic = list.is_some_and(|list| list.ends_with("..."));
    let list = list.map(|list| list.trim_end_matches(", ..."));

    let bare = |name: &str| name.trim_end_matches(['+', '*', '~', '!']).to_owned();
    let default_target = bare(names.split(' ').next().expect("a call has a name")).to_lowercase();
    let (function, first_arguments) = split_off(target.unwrap_or(&default_target), "(");
    let first_arguments = first_arguments.map_or(String::new(), |list| list.replace(')', ", "));

    let mut calls = Vec::new();
    for marked in names.split(' ') {
        let name = bare(marked);
        let forms = if marked.contains('*') {
            vec![
                (Form::Blocking, name.clone(), ""),
                (Form::Nonblocking, format!("I{}", name.to_lowercase()), ", >request"),
                (Form::Persistent, format!("{name}_init"), ", info, >request"),
            ]
        } else {
            vec![(Form::NoCollective, name, "")]
        };
        for (form, name, more_parameters) in forms {
            for is_large in
                [false, true].into_iter().filter(|&is_large| !is_large || marked.contains('+'))
            {
                let parameters = list.map(|list| {
                    let list = format!("{list}{more_parameters}");
                    list.split_terminator(", ")
                        .map(|text| Parameter::parse(text, is_large))
                        .collect()
                });
                let body = match section {
                    "calls" => Body::Function {
                        path: format!("crate::{subject}::{function}"),
                        first_arguments: first_arguments.replace("LARGE", &is_large.to_string()),
                        form,
                    },
                    "refused" => Body::Refused { class: subject.to_owned() },
                    "absent" => Body::Absent { reason: subject.to_owned() },
                    _ => panic!("there is no section {section:?}"),
                };
                calls.push(Call {
                    name: with_prefix(&name) + if is_large { "_c" } else { "" },
                    parameters,
                    is_variadic,
                    returns: returns.map(str::to_owned),
                    takes_lock: !marked.contains('~'),
                    direct: (marked.contains('!')
                        && matches!(form, Form::NoCollective | Form::Blocking))
                    .then(|| format!("crate::direct::{default_target}")),
                    body,
                });
            }
        }
    }
    calls
}
