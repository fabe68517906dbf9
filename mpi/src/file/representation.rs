//! How data is stored in a file, and its conversion to and from that.

use std::{cell::RefCell, collections::BTreeMap};

use crate::{
    abi::{
        arguments::Address,
        callbacks::{self, ConversionCallbacks},
        constants::*,
    },
    datatype::{
        Datatype, TypeMap,
        external::{self, Conversion},
        predefined::{self, Basic, Element},
    },
    engine::lock::Global,
    error::{Error, Result, ensure},
    handle::Object,
    memory::Memory,
    packing,
};

static REGISTERED: Global<RefCell<BTreeMap<String, ConversionCallbacks>>> =
    Global::new(RefCell::new(BTreeMap::new()));

pub enum Representation {
    Native,
    /// The native representation, under the name `internal`, which promises less.
    Internal,
    External32,
    Registered(String, ConversionCallbacks),
}

impl Representation {
    pub fn named(name: &str) -> Result<Self> {
        let predefined = [Self::Native, Self::Internal, Self::External32]
            .into_iter()
            .find(|it| it.name().eq_ignore_ascii_case(name));
        let found = predefined.or_else(|| {
            REGISTERED
                .borrow()
                .get(name)
                .map(|callbacks| Self::Registered(name.to_owned(), *callbacks))
        });
        found.ok_or_else(|| {
            Error::new(
                ERR_UNSUPPORTED_DATAREP,
                format_args!("there is no data representation {name:?}"),
            )
        })
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Native => "native",
            Self::Internal => "internal",
            Self::External32 => "external32",
            Self::Registered(name, _) => name,
        }
    }

    pub fn is_native(&self) -> bool {
        matches!(self, Self::Native | Self::Internal)
    }

    fn size_of(&self, basic: &Basic) -> Result<i64> {
        match (self, basic.element) {
            (Self::Native | Self::Internal, _) => Ok(basic.size() as i64),
            (Self::External32, _) => Ok(external::size_of(basic) as i64),
            (_, Element::Pair(value, index)) => {
                Ok(self.size_of(predefined::get(value))? + self.size_of(predefined::get(index))?)
            }
            (Self::Registered(_, callbacks), _) => {
                callbacks.extent(basic.handle).map_err(|error| error.with_class(ERR_CONVERSION))
            }
        }
    }

    /// A datatype as it lies in a file.
    pub fn map_of(&self, datatype: &Datatype) -> Result<TypeMap> {
        if self.is_native() {
            Ok(datatype.map.clone())
        } else {
            datatype.map_with_sizes(&|basic| self.size_of(basic))
        }
    }

    /// The bytes that some memory takes in a file.
    pub fn len_of(&self, memory: &Memory) -> Result<usize> {
        if self.is_native() {
            Ok(memory.len())
        } else {
            Ok((self.map_of(memory.datatype())?.size as usize).saturating_mul(memory.count()))
        }
    }

    /// Converts between elements in memory and their bytes in a file, of which there are as many.
    pub fn convert(&self, conversion: Conversion, elements: &Memory, bytes: &Memory) -> Result<()> {
        let function = match self {
            Self::External32 => return packing::convert(conversion, elements, bytes).map(drop),
            Self::Registered(_, callbacks) if conversion == Conversion::Encode => {
                Some((callbacks, callbacks.write))
            }
            Self::Registered(_, callbacks) => Some((callbacks, callbacks.read)),
            Self::Native | Self::Internal => None,
        };
        let Some((callbacks, function)) = function.filter(|(_, function)| !function.is_null())
        else {
            return if conversion == Conversion::Encode {
                elements.copy_to(bytes)
            } else {
                bytes.copy_to(elements)
            };
        };
        let items = elements.datatype().map.signature.elements * elements.count() as i64;
        let items = items
            .try_into()
            .map_err(|_| Error::new(ERR_CONVERSION, "one access converts fewer than 2^31 items"))?;
        let converted = elements.datatype().lend_handle(|datatype| {
            callbacks.convert(function, elements.address(), datatype, items, bytes.address(), 0)
        });
        converted.map_err(|error| error.with_class(ERR_CONVERSION))
    }
}

pub fn register(
    name: String,
    read: Address,
    write: Address,
    extent: Address,
    state: Address,
) -> Result<()> {
    ensure!(
        (1..MAX_DATAREP_STRING as usize).contains(&name.len()),
        ERR_ARG,
        "a representation's name has 1 to {} bytes",
        MAX_DATAREP_STRING - 1
    );
    ensure!(
        Representation::named(&name).is_err(),
        ERR_DUP_DATAREP,
        "there is already a data representation {name:?}"
    );
    REGISTERED.borrow_mut().insert(
        name,
        ConversionCallbacks { read, write, extent: callbacks::check(extent)?, state },
    );
    Ok(())
}
