//! An [`Address`] in JSON: a hexadecimal string, since many readers round integers above 2^53.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Address;

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value = u64::from_str_radix(text.trim_start_matches("0x"), 16);
        value.map(Self).map_err(de::Error::custom)
    }
}
