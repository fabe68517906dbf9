//! Writes the Rust side of the table: its constants, and an exported function for each call.

use crate::{
    kinds::{Parameter, Role, rust_type},
    table::{Body, Call, Form, Table},
};

pub fn constants(table: &Table) -> String {
    let lines = table.constants.iter().map(|constant| {
        let name = constant.name.split_once('_').expect("it has a prefix").1;
        let name = name.strip_prefix('2').map_or(name.to_owned(), |single| format!("TWO_{single}"));
        let conversion = if constant.value.starts_with("0x") { "_u32.cast_signed()" } else { "" };
        format!(
            "pub const {name}: {} = {}{conversion};\n",
            rust_type(&constant.c_type),
            constant.value
        )
    });
    lines.collect()
}

/// Both names of a call lead to one private function, so that a profiler which takes over either sees no other call.
pub fn functions(table: &Table) -> String {
    let mut text = String::new();
    for call in &table.calls {
        let parameters = call.parameters.as_deref().unwrap_or_default();
        let parts = || parameters.iter().flat_map(|parameter| &parameter.parts);
        let declared = parts()
            .map(|part| format!("{}: {}, ", part.variable, part.rust_type))
            .collect::<String>();
        let passed = parts().map(|part| format!("{}, ", part.variable)).collect::<String>();
        let signature =
            format!("({declared}) -> {}", rust_type(call.returns.as_deref().unwrap_or("int")));
        let name = &call.name;
        let mut work = work_of(call, parameters);
        if let Some(direct) = &call.direct {
            text += &format!(
                "#[inline(never)]\nunsafe fn general_{name}({declared}) -> Result<(), Error> {{\n{work}\n}}\n"
            );
            let inputs = Vec::from_iter(
                parameters.iter().filter_map(|it| it.direct.as_deref().or(it.input())),
            );
            work = format!(
                "match {direct}({}) {{ Some(outcome) => outcome, None => {{ std::hint::cold_path(); general_{name}({passed}) }} }}",
                inputs.join(", ")
            );
        }
        let is_plain = call.returns.is_some() || matches!(call.body, Body::Refused { .. });
        let body = if is_plain { work } else { entry(call, parameters, &work) };
        text += &format!(
            "#[inline(never)]\nunsafe extern \"C-unwind\" fn do_{name}{signature} {{\n{body}\n}}\n"
        );
        for prefix in ["", "P"] {
            text += &format!(
                "#[unsafe(no_mangle)]\nunsafe extern \"C-unwind\" fn {prefix}{name}{signature} {{ do_{name}({passed}) }}\n"
            );
        }
    }
    text
}

fn work_of(call: &Call, parameters: &[Parameter]) -> String {
    match &call.body {
        Body::Refused { class } => format!("crate::tools::refuse({class})"),
        Body::Absent { reason } => format!(
            "Err(Error::new(ERR_UNSUPPORTED_OPERATION, {:?}))",
            format!("this call is absent: {reason}")
        ),
        Body::Function { path, .. } if call.returns.is_some() => {
            let inputs = Vec::from_iter(parameters.iter().filter_map(Parameter::input));
            format!("{path}({})", inputs.join(", "))
        }
        Body::Function { path, first_arguments, form } => {
            work(path, first_arguments, *form, parameters)
        }
    }
}

/// Wraps the work of a call that returns an error code.
fn entry(call: &Call, parameters: &[Parameter], work: &str) -> String {
    // The error handler is that of the first object which has one. A file that is not open has the null file's.
    let subject = parameters.iter().find_map(|parameter| parameter.subject.clone());
    let origin = match subject {
        _ if call.name == "MPI_File_open"
            || call.name == "MPI_File_delete"
            || call.name.starts_with("MPI_Register_datarep") =>
        {
            "Origin::Object(Subject::File, 0)".to_owned()
        }
        Some((subject, handle)) => format!("Origin::Object(Subject::{subject}, {handle})"),
        None if parameters
            .iter()
            .any(|it| it.variable == "errhandler_" && it.parts[0].rust_type == "i32") =>
        {
            "Origin::Handler(errhandler_)".to_owned()
        }
        None => "Origin::Unknown".to_owned(),
    };
    format!(
        "entry::call({:?}, {origin}, {}, #[inline(always)] || {{\n{work}\n}})",
        call.name, call.takes_lock
    )
}

/// Converts the inputs, calls the function, and stores its outputs.
fn work(path: &str, first_arguments: &str, form: Form, parameters: &[Parameter]) -> String {
    let mut text = String::new();
    let mut nulls = String::new();
    let mut inputs = Vec::new();
    let mut outputs = Vec::new();
    for Parameter { variable, role, .. } in parameters {
        if let Role::Output { null } = role {
            text += &format!(
                "arguments::check_output({variable}, {:?})?;\n",
                variable.trim_end_matches('_')
            );
            nulls += &null.map_or(String::new(), |null| {
                format!("arguments::clear_output({variable}, {null});\n")
            });
            outputs.push(variable.as_str());
        }
    }
    for Parameter { variable, role, .. } in parameters {
        if let Role::Input(conversion) = role {
            text += &format!("let {variable} = {conversion};\n");
            inputs.push(variable.as_str());
        }
    }
    let then = match form {
        Form::NoCollective => String::new(),
        Form::Blocking => ".run()?".to_owned(),
        Form::Nonblocking => ".start()?".to_owned(),
        Form::Persistent => format!(".persist({})?", inputs.pop().expect("it has an info")),
    };
    let results = Vec::from_iter(outputs.iter().map(|output| format!("{output}value")));
    text += &format!(
        "let ({}) = {path}({first_arguments}{})?{then};\n",
        results.join(", "),
        inputs.join(", ")
    );
    for output in outputs {
        text += &format!("Output::store({output}value, {output});\n");
    }
    // An output may be the place of an input, so it is left alone until the call is over.
    if nulls.is_empty() {
        text + "Ok(())"
    } else {
        format!("(|| {{\n{text}Ok(())\n}})().inspect_err(|_: &Error| {{\n{nulls}}})")
    }
}
