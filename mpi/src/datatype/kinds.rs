//! The calls that find a predefined datatype by its size, its precision or its parts.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use super::{
    Datatype,
    contents::{Contents, Kind},
    predefined,
};
use crate::{
    abi::constants::*,
    engine::lock::Global,
    error::{Error, Result, ensure},
    handle::{Handle, Object},
};

/// The datatypes that have been made, by their arguments, since the same arguments must give the same handle.
static MADE: Global<RefCell<BTreeMap<Vec<i64>, Rc<Datatype>>>> =
    Global::new(RefCell::new(BTreeMap::new()));

/// The decimal digits and exponent range of gfortran's kinds, with their real and complex datatypes.
const FLOATS: [(i32, i32, i32, i32); 4] = [
    (6, 37, REAL4, COMPLEX8),
    (15, 307, REAL8, COMPLEX16),
    (18, 4931, LONG_DOUBLE, C_LONG_DOUBLE_COMPLEX),
    (33, 4931, REAL16, COMPLEX32),
];
const INTEGERS: [(i32, i32); 5] =
    [(2, INTEGER1), (4, INTEGER2), (9, INTEGER4), (18, INTEGER8), (38, INTEGER16)];

fn of_kind(combiner: i32, arguments: &[i64], basic: Option<i32>) -> Result<Rc<Datatype>> {
    let basic = basic.ok_or_else(|| {
        Error::new(ERR_ARG, format_args!("Fortran has no kind for {arguments:?}"))
    })?;
    let map = Datatype::from_handle(basic)?.map.clone();
    let mut made = MADE.borrow_mut();
    let datatype = made.entry([&[combiner.into()], arguments].concat()).or_insert_with(|| {
        let contents = Contents::new(combiner, false, &[(Kind::Int, arguments)], Vec::new());
        Rc::new(Datatype {
            is_committed: true.into(),
            ..Datatype::new(Handle::new(), map, Some(contents))
        })
    });
    Ok(datatype.clone())
}

pub fn f90_integer(range: i32) -> Result<Rc<Datatype>> {
    let kind = INTEGERS.iter().find(|&&(digits, _)| range <= digits && range != UNDEFINED);
    of_kind(COMBINER_F90_INTEGER, &[range.into()], kind.map(|&(_, basic)| basic))
}

pub fn f90_float(combiner: i32, precision: i32, range: i32) -> Result<Rc<Datatype>> {
    ensure!(
        precision != UNDEFINED || range != UNDEFINED,
        ERR_ARG,
        "a kind needs a precision or a range"
    );
    let kind =
        FLOATS.iter().find(|&&(digits, exponent, ..)| precision <= digits && range <= exponent);
    let basic = kind
        .map(|&(_, _, real, complex)| if combiner == COMBINER_F90_REAL { real } else { complex });
    of_kind(combiner, &[precision.into(), range.into()], basic)
}

pub fn match_size(class: i32, size: i32) -> Result<Rc<Datatype>> {
    let candidates: &[i32] = match class {
        TYPECLASS_INTEGER => &[INTEGER1, INTEGER2, INTEGER4, INTEGER8, INTEGER16],
        TYPECLASS_REAL => &[REAL2, REAL4, REAL8, REAL16],
        TYPECLASS_COMPLEX => &[COMPLEX4, COMPLEX8, COMPLEX16, COMPLEX32],
        _ => &[],
    };
    let found = candidates.iter().find(|&&handle| predefined::get(handle).size() == size as usize);
    Datatype::from_handle(*found.ok_or_else(|| {
        Error::new(ERR_ARG, format_args!("the class {class} has no type of {size} bytes"))
    })?)
}

pub fn get_value_index(value: Rc<Datatype>, index: Rc<Datatype>) -> Result<Option<Rc<Datatype>>> {
    predefined::find_pair(value.handle.get(), index.handle.get())
        .map(|pair| Datatype::from_handle(pair.handle))
        .transpose()
}
