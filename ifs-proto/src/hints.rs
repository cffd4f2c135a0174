//! How a workflow steers storage, as the xattrs `user.ifs.KEY`.

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_NAME_BYTES, MAX_REPLICAS};
use crate::{Error, Result};

pub const XATTR_PREFIX: &str = "user.ifs.";
pub const HINT_KEYS: [&str; 4] = ["replicas", "placement", "tier", "pin"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tier {
    Ram,
    Ssd,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    Local,
    Stripe,
    Broadcast,
    With(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hints {
    pub replicas: Option<u8>,
    pub placement: Option<Placement>,
    pub tier: Option<Tier>,
    pub pin: Option<bool>,
}

impl Hints {
    pub const NONE: Self = Self { replicas: None, placement: None, tier: None, pin: None };

    pub fn get(&self, key: &str) -> Option<String> {
        match key {
            "replicas" => self.replicas.map(|count| count.to_string()),
            "placement" => self.placement.as_ref().map(|placement| match placement {
                Placement::Local => "local".into(),
                Placement::Stripe => "stripe".into(),
                Placement::Broadcast => "broadcast".into(),
                Placement::With(group) => format!("with:{group}"),
            }),
            "tier" => self.tier.map(|tier| if tier == Tier::Ram { "ram" } else { "ssd" }.into()),
            "pin" => self.pin.map(|pin| pin.to_string()),
            _ => None,
        }
    }

    /// `None` clears the hint.
    pub fn set(&mut self, key: &str, value: Option<&str>) -> Result<()> {
        fn parsed<T>(value: Option<&str>, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
            value.map(|text| parse(text.trim()).ok_or(Error::Invalid)).transpose()
        }
        match key {
            "replicas" => {
                self.replicas = parsed(value, |text| text.parse().ok().filter(|n| (1..=MAX_REPLICAS).contains(n)))?;
            }
            "placement" => self.placement = parsed(value, parse_placement)?,
            "tier" => self.tier = parsed(value, parse_tier)?,
            "pin" => self.pin = parsed(value, parse_switch)?,
            _ => return Err(Error::Invalid),
        }
        Ok(())
    }
}

fn parse_placement(text: &str) -> Option<Placement> {
    match text {
        "local" => Some(Placement::Local),
        "stripe" => Some(Placement::Stripe),
        "broadcast" => Some(Placement::Broadcast),
        _ => {
            let group = text.strip_prefix("with:")?;
            (1..=MAX_NAME_BYTES).contains(&group.len()).then(|| Placement::With(group.into()))
        }
    }
}

fn parse_tier(text: &str) -> Option<Tier> {
    match text {
        "ram" => Some(Tier::Ram),
        "ssd" => Some(Tier::Ssd),
        _ => None,
    }
}

fn parse_switch(text: &str) -> Option<bool> {
    match text {
        "" | "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    }
}
