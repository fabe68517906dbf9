//! The kinds of parameter: how C declares each, and how it becomes an argument of a function or gets its result.

/// One parameter of the table, which may be several in C.
#[derive(Clone)]
pub struct Parameter {
    /// Its variable in the exported function.
    pub variable: String,
    pub parts: Vec<Part>,
    pub role: Role,
    /// The argument of a direct path, if that differs: a handle that has not been looked up, or the place of an output.
    pub direct: Option<String>,
    /// If it is a handle whose object has an error handler, the `Subject`, and an expression for the handle.
    pub subject: Option<(&'static str, String)>,
}

/// One parameter in C.
#[derive(Clone)]
pub struct Part {
    pub declaration: String,
    pub variable: String,
    pub rust_type: String,
}

#[derive(Clone)]
pub enum Role {
    /// The expression that converts it.
    Input(String),
    /// For a handle, the constant that it is set to if the call fails.
    Output { null: Option<&'static str> },
}

struct HandleKind {
    name: &'static str,
    c_type: &'static str,
    /// The constant for no handle.
    null: &'static str,
    /// The `Subject` that it is, if it has an error handler.
    subject: Option<&'static str>,
}

const HANDLES: [HandleKind; 11] = [
    HandleKind { name: "comm", c_type: "MPI_Comm", null: "COMM_NULL", subject: Some("Comm") },
    HandleKind {
        name: "errhandler",
        c_type: "MPI_Errhandler",
        null: "ERRHANDLER_NULL",
        subject: None,
    },
    HandleKind { name: "file", c_type: "MPI_File", null: "FILE_NULL", subject: Some("File") },
    HandleKind { name: "group", c_type: "MPI_Group", null: "GROUP_NULL", subject: None },
    HandleKind { name: "info", c_type: "MPI_Info", null: "INFO_NULL", subject: None },
    HandleKind { name: "message", c_type: "MPI_Message", null: "MESSAGE_NULL", subject: None },
    HandleKind { name: "op", c_type: "MPI_Op", null: "OP_NULL", subject: None },
    HandleKind { name: "request", c_type: "MPI_Request", null: "REQUEST_NULL", subject: None },
    HandleKind {
        name: "session",
        c_type: "MPI_Session",
        null: "SESSION_NULL",
        subject: Some("Session"),
    },
    HandleKind { name: "type", c_type: "MPI_Datatype", null: "DATATYPE_NULL", subject: None },
    HandleKind { name: "win", c_type: "MPI_Win", null: "WIN_NULL", subject: Some("Window") },
];

/// The type whose `from_handle` looks a handle up.
fn object_type(kind: &str) -> String {
    match kind {
        "op" => "Operator".to_owned(),
        "type" => "Datatype".to_owned(),
        "win" => "Window".to_owned(),
        _ => kind[..1].to_uppercase() + &kind[1..],
    }
}

/// The C type of a kind that is a number, in the ordinary and in the large-count form.
fn number_types(kind: &str) -> Option<[&'static str; 2]> {
    Some(match kind {
        "int" | "bool" => ["int"; 2],
        "count" => ["int", "MPI_Count"],
        "disp" => ["MPI_Aint", "MPI_Count"],
        "unit" => ["int", "MPI_Aint"],
        "aint" => ["MPI_Aint"; 2],
        "large" => ["MPI_Count"; 2],
        "offset" => ["MPI_Offset"; 2],
        "safety" => ["MPI_T_cb_safety"; 2],
        _ => [HANDLES.iter().find(|handle| handle.name == kind)?.c_type; 2],
    })
}

pub fn rust_type(c_type: &str) -> &'static str {
    match c_type {
        "MPI_Aint" | "MPI_Count" | "MPI_Offset" | "MPI_File" => "i64",
        "double" => "f64",
        pointer if pointer.ends_with('*') => "isize",
        _ => "i32",
    }
}

/// The C type of a kind that is a pointer, and the function that converts it.
fn pointer_kind(kind: &str) -> Option<(&str, &'static str)> {
    Some(match kind {
        "ptr" => ("void *", "Address::new"),
        "cptr" => ("const void *", "Address::new"),
        "str" => ("const char *", "arguments::string"),
        "path" => ("const char *", "arguments::path"),
        "text" => ("char *", "Text::new"),
        "status" => ("MPI_Status *", "Statuses::new"),
        "cstatus" => ("const MPI_Status *", "Statuses::new"),
        _ => (kind.strip_prefix('{')?.strip_suffix('}')?, "Address::new"),
    })
}

/// The parameters that a kind stands for, and the function that joins them.
fn compound_kind(kind: &str) -> Option<(&'static str, &'static str)> {
    Some(match kind {
        "send" => ("cptr buf, count count, ?type type", "Buffer::new"),
        "recv" => ("ptr buf, count count, ?type type", "Buffer::new"),
        "sendv" => ("cptr buf, count[] counts, unit[] displs, ?type type", "Buffers::varied"),
        "recvv" => ("ptr buf, count[] counts, unit[] displs, ?type type", "Buffers::varied"),
        "sendw" => ("cptr buf, count[] counts, unit[] displs, type[] types", "Buffers::typed"),
        "recvw" => ("ptr buf, count[] counts, unit[] displs, type[] types", "Buffers::typed"),
        "sendn" => ("cptr buf, count[] counts, aint[] displs, type[] types", "Buffers::typed"),
        "recvn" => ("ptr buf, count[] counts, aint[] displs, type[] types", "Buffers::typed"),
        "target" => ("int rank, aint disp, count count, ?type type", "Destination::new"),
        _ => return None,
    })
}

impl Parameter {
    pub fn parse(text: &str, is_large: bool) -> Self {
        let (marked, name) =
            text.rsplit_once(' ').unwrap_or((text, text.trim_start_matches(['>', '&', '?'])));
        let variable = format!("{name}_");
        let single = |declaration: String, rust_type: String, role: Role| Self {
            variable: variable.clone(),
            parts: vec![Part { declaration, variable: variable.clone(), rust_type }],
            role,
            direct: None,
            subject: None,
        };

        if let Some((members, join)) = compound_kind(marked) {
            let prefixed = |member: &str| member.replace(' ', &format!(" {name}_"));
            let members =
                Vec::from_iter(members.split(", ").map(|it| Self::parse(&prefixed(it), is_large)));
            let inputs = Vec::from_iter(members.iter().filter_map(Self::input));
            let role = Role::Input(format!("{join}({})", inputs.join(", ")));
            return Self {
                variable,
                parts: members.into_iter().flat_map(|it| it.parts).collect(),
                role,
                direct: None,
                subject: None,
            };
        }
        if let Some((c_type, convert)) = pointer_kind(marked) {
            let is_checked = convert.starts_with("arguments");
            let call = if is_checked {
                format!("({variable}, {name:?})?")
            } else {
                format!("({variable})")
            };
            return single(
                format!("{c_type} {name}"),
                "*mut u8".into(),
                Role::Input(format!("{convert}{call}")),
            );
        }
        if marked == ">pointer" {
            // The standard declares the address of a pointer as `void *`.
            return single(
                format!("void * {name}"),
                "*mut isize".into(),
                Role::Output { null: None },
            );
        }
        if marked == "ranges" {
            let role = Role::Input(format!("Numbers::new({variable}, {name:?})"));
            return single(format!("int {name}[][3]"), "*mut i32".into(), role);
        }

        let kind = marked.trim_start_matches(['>', '&', '?']).trim_end_matches("[]");
        let c_type = number_types(kind).unwrap_or_else(|| panic!("{text:?} has no known kind"))
            [usize::from(is_large)];
        let handle = HANDLES.iter().find(|handle| handle.name == kind);
        let pointer = format!("*mut {}", rust_type(c_type));
        if marked.ends_with("[]") {
            let qualifier = if marked.starts_with('>') { "" } else { "const " };
            let role = Role::Input(format!("Numbers::new({variable}, {name:?})"));
            return single(format!("{qualifier}{c_type} {name}[]"), pointer, role);
        }
        if marked.starts_with('>') {
            let role = Role::Output { null: handle.map(|handle| handle.null) };
            let direct = Some(format!("Place::new({variable}, {name:?})?"));
            return Self { direct, ..single(format!("{c_type} * {name}"), pointer, role) };
        }
        let subject = handle.and_then(|handle| handle.subject);
        if marked.starts_with('&') {
            let role = Role::Input(format!("Place::new({variable}, {name:?})?"));
            let subject = subject.map(|subject| {
                (subject, format!("{variable}.as_ref().map_or(0, |&it| it as i32)"))
            });
            return Self { subject, ..single(format!("{c_type} * {name}"), pointer, role) };
        }
        let conversion = match kind {
            _ if marked.starts_with('?') => format!("{variable} as i32"),
            _ if handle.is_some() => {
                format!("{}::from_handle({variable} as i32)?", object_type(kind))
            }
            "int" => variable.clone(),
            "bool" => format!("{variable} != 0"),
            _ => format!("{variable} as i64"),
        };
        Self {
            direct: handle.map(|_| format!("{variable} as i32")),
            subject: subject.map(|subject| (subject, format!("{variable} as i32"))),
            ..single(format!("{c_type} {name}"), rust_type(c_type).into(), Role::Input(conversion))
        }
    }

    pub fn input(&self) -> Option<&str> {
        if let Role::Input(conversion) = &self.role { Some(conversion) } else { None }
    }
}
