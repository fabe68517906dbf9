//! Writes `mpi.h`.

use crate::table::{Call, Table};

const OPENING: &str = "\
/* MPI 4.1 over matchwire, with MPICH's ABI. This file is generated. */
#ifndef MPI_INCLUDED
#define MPI_INCLUDED
#define MATCHWIRE_MPI 1

#include <stdint.h>

#ifdef __cplusplus
extern \"C\" {
#endif
";

const CLOSING: &str = "
#ifdef __cplusplus
}
#endif
#endif
";

pub fn write(table: &Table) -> String {
    let mut lines = vec![OPENING.to_owned()];
    lines.extend(table.declarations.iter().cloned());
    lines.push(String::new());
    lines.extend(table.constants.iter().map(|constant| {
        // A plain number can be tested by the preprocessor.
        let cast =
            if constant.c_type == "int" { String::new() } else { format!("({})", constant.c_type) };
        format!("#define {} ({cast}{})", constant.name, constant.value)
    }));
    lines.push(String::new());
    lines.extend(table.calls.iter().flat_map(prototypes));
    lines.push(CLOSING.to_owned());
    lines.join("\n")
}

fn prototypes(call: &Call) -> Vec<String> {
    // MPICH's bindings for other languages declare their private calls themselves.
    let Some(parameters) = call.parameters.as_ref().filter(|_| !call.name.starts_with("MPII_"))
    else {
        return Vec::new();
    };
    let parts = parameters.iter().flat_map(|parameter| &parameter.parts);
    let mut list = Vec::from_iter(parts.map(|part| part.declaration.replace("* ", "*")));
    if call.is_variadic {
        list.push("...".to_owned());
    }
    let list = if list.is_empty() { "void".to_owned() } else { list.join(", ") };
    let returns = call.returns.as_deref().unwrap_or("int");
    ["", "P"].map(|prefix| format!("{returns} {prefix}{}({list});", call.name)).into()
}
