//! Enums whose members have a wire name: the lower-case name used in JSON and on command lines.

use std::fmt::Debug;

use serde::{Serialize, de::DeserializeOwned};

/// An enum that is serialised as its members' wire names. `Debug` gives a member's Rust name.
pub trait WireEnum: Copy + Debug + Serialize + DeserializeOwned + 'static {
    /// What the enum is called in error messages, such as "runtime type".
    const KIND: &'static str;
    /// Every member, in order of declaration.
    const MEMBERS: &'static [Self];
    /// Other spellings that [`Self::parse`] accepts. JSON does not.
    const ALIASES: &'static [(&'static str, Self)];

    /// The member's name in JSON and on command lines.
    fn wire_name(self) -> &'static str;

    /// Finds a member by wire name or alias, ignoring ASCII case.
    fn parse(name: &str) -> Result<Self, UnknownName> {
        let members = Self::MEMBERS.iter().map(|&member| (member.wire_name(), member));
        members
            .chain(Self::ALIASES.iter().copied())
            .find(|(known, _)| known.eq_ignore_ascii_case(name))
            .map(|(_, member)| member)
            .ok_or_else(|| UnknownName { kind: Self::KIND, name: name.to_owned() })
    }

    /// The wire names, separated by commas.
    fn choices() -> String {
        let names: Vec<_> = Self::MEMBERS.iter().map(|member| member.wire_name()).collect();
        names.join(", ")
    }
}

/// The error for a name that no member has. Its wording matches that of Shepherd Model Gateway
/// (SMG).
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("Unknown {kind}: {name}")]
pub struct UnknownName {
    kind: &'static str,
    name: String,
}

/// Declares a [`WireEnum`], with serde, `Display` and `FromStr`.
macro_rules! wire_enum {
    (
        $(#[$meta:meta])*
        $name:ident as $kind:literal {
            $($(#[$member_meta:meta])* $member:ident = $wire:literal $(| $alias:literal)*,)+
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$member_meta])* #[serde(rename = $wire)] $member,)+
        }

        impl $crate::config::WireEnum for $name {
            const KIND: &'static str = $kind;
            const MEMBERS: &'static [Self] = &[$(Self::$member),+];
            const ALIASES: &'static [(&'static str, Self)] = &[$($(($alias, Self::$member),)*)+];

            fn wire_name(self) -> &'static str {
                match self {
                    $(Self::$member => $wire,)+
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str($crate::config::WireEnum::wire_name(*self))
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::config::UnknownName;

            fn from_str(name: &str) -> Result<Self, Self::Err> {
                $crate::config::WireEnum::parse(name)
            }
        }
    };
}
pub(crate) use wire_enum;
