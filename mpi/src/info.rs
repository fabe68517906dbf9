//! Info objects, which any thread may use at any time, and the hints that other objects take from them.

use parking_lot::Mutex;
use slab::Slab;

use crate::{
    abi::{
        arguments::{Address, Place, Text},
        constants::*,
    },
    error::{Error, Result, ensure},
    handle,
    job::inquiries,
    memory::Memory,
};

static INFOS: Mutex<Slab<Info>> = Mutex::new(Slab::new());

/// Keys with their values, in the order in which they were first set.
#[derive(Clone, Default)]
pub struct Info(Vec<(String, String)>);

impl Info {
    pub fn of(pairs: &[(&str, &str)]) -> Self {
        Self(pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect())
    }

    /// A copy, for a call that takes hints.
    pub fn from_handle(handle: i32) -> Result<Self> {
        if handle == INFO_NULL { Ok(Self::default()) } else { dup(handle) }
    }

    pub fn into_handle(self) -> i32 {
        handle::compose(INFO_NULL, INFOS.lock().insert(self))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(own, _)| own == key).map(|(_, value)| value.trim())
    }

    pub fn is_true(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn set(&mut self, key: &str, value: impl ToString) {
        match self.0.iter_mut().find(|(own, _)| own == key) {
            Some((_, old)) => *old = value.to_string(),
            None => self.0.push((key.to_owned(), value.to_string())),
        }
    }

    /// Takes the values of the keys that it already has. A hint that is true or false takes no other value.
    pub fn updated(mut self, given: &Self) -> Self {
        let is_boolean =
            |value: &str| ["true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word));
        for (key, value) in &mut self.0 {
            match given.get(key) {
                Some(new) if !is_boolean(value) => *value = new.to_owned(),
                Some(new) if is_boolean(new) => *value = new.to_lowercase(),
                _ => {}
            }
        }
        self
    }
}

fn with<T>(handle: i32, act: impl FnOnce(&mut Info) -> Result<T>) -> Result<T> {
    let mut infos = INFOS.lock();
    let info = handle::index_in(INFO_NULL, handle).and_then(|index| infos.get_mut(index));
    act(info.ok_or_else(|| match handle {
        INFO_ENV => Error::new(ERR_INFO, "MPI_INFO_ENV cannot be changed"),
        _ => handle::invalid(ERR_INFO, "info object", INFO_NULL, handle),
    })?)
}

fn read<T>(handle: i32, look: impl FnOnce(&Info) -> Result<T>) -> Result<T> {
    if handle == INFO_ENV {
        look(&inquiries::environment())
    } else {
        with(handle, |info| look(info))
    }
}

fn check_key(key: &str) -> Result<()> {
    ensure!(
        (1..=MAX_INFO_KEY as usize).contains(&key.len()),
        ERR_INFO_KEY,
        "a key has 1 to {MAX_INFO_KEY} bytes, and not {}",
        key.len()
    );
    Ok(())
}

fn value_of(handle: i32, key: &str) -> Result<Option<String>> {
    check_key(key)?;
    read(handle, |info| {
        Ok(info.0.iter().find(|(own, _)| own == key).map(|(_, value)| value.clone()))
    })
}

pub fn create() -> Result<Info> {
    Ok(Info::default())
}

pub fn create_env(_argc: i32, _argv: Address) -> Result<Info> {
    Ok(inquiries::environment())
}

pub fn dup(handle: i32) -> Result<Info> {
    read(handle, |info| Ok(info.clone()))
}

pub fn free(place: Place) -> Result<()> {
    with(place.handle(), |_| Ok(()))?;
    handle::index_in(INFO_NULL, place.handle()).and_then(|index| INFOS.lock().try_remove(index));
    place.set(INFO_NULL);
    Ok(())
}

pub fn set(handle: i32, key: String, value: String) -> Result<()> {
    check_key(&key)?;
    ensure!(
        value.len() <= MAX_INFO_VAL as usize,
        ERR_INFO_VALUE,
        "a value has at most {MAX_INFO_VAL} bytes, and not {}",
        value.len()
    );
    with(handle, |info| {
        info.set(&key, value);
        Ok(())
    })
}

pub fn set_hex(handle: i32, key: String, value: Address, len: i32) -> Result<()> {
    let text = Memory::bytes_at(value, len.into())?.read(|bytes| hex::encode(bytes))?;
    set(handle, key, text)
}

pub fn delete(handle: i32, key: String) -> Result<()> {
    check_key(&key)?;
    with(handle, |info| {
        let position = info.0.iter().position(|(own, _)| *own == key);
        info.0.remove(
            position.ok_or_else(|| {
                Error::new(ERR_INFO_NOKEY, format_args!("there is no key {key:?}"))
            })?,
        );
        Ok(())
    })
}

pub fn get(handle: i32, key: String, most: i32, room: Text) -> Result<bool> {
    ensure!(most >= 0, ERR_ARG, "a value cannot have {most} bytes");
    let written = value_of(handle, &key)?.map(|value| room.write(&value, most.saturating_add(1)));
    Ok(written.transpose()?.is_some())
}

pub fn get_string(handle: i32, key: String, len: Place, room: Text) -> Result<bool> {
    Ok(value_of(handle, &key)?.map(|value| room.write_measured(&value, len)).transpose()?.is_some())
}

pub fn get_valuelen(handle: i32, key: String) -> Result<(Option<i32>, bool)> {
    let len = value_of(handle, &key)?.map(|value| value.len() as i32);
    Ok((len, len.is_some()))
}

pub fn get_nkeys(handle: i32) -> Result<i32> {
    read(handle, |info| Ok(info.0.len() as i32))
}

pub fn get_nthkey(handle: i32, number: i32, room: Text) -> Result<()> {
    read(handle, |info| {
        let pair = info.0.get(number as usize);
        let (key, _) = pair.ok_or_else(|| {
            Error::new(ERR_ARG, format_args!("there is no key {number} among {}", info.0.len()))
        })?;
        room.write(key, MAX_INFO_KEY + 1).map(drop)
    })
}
