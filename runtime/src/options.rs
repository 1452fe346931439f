//! How a family declares its options.

/// Declares what a user may ask for, the settings that come of it, and the numbers that are `in both`.
///
/// A number's line has its help, type, default and range. From that come its field in both structs, its check, and by way
/// of its schema the flag, the JSON field and the Python keyword.
macro_rules! options {
    (
        $(#[$asked_meta:meta])* pub struct $asked:ident { $($optional:tt)* }
        $(#[$settings_meta:meta])* pub struct $settings:ident {
            $($(#[$meta:meta])* $visibility:vis $field:ident: $type:ty = $value:expr,)*
        }
        in both { $($(#[doc = $help:literal])* $name:ident: $number:ty = $default:expr, $least:literal..=$most:expr;)* }
    ) => {
        $(#[$asked_meta])*
        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default)]
        #[non_exhaustive]
        pub struct $asked {
            $($optional)*
            $(
                $(#[doc = $help])*
                #[schemars(extend("default" = $default, "minimum" = $least, "maximum" = $most))]
                pub $name: Option<$number>,
            )*
        }

        $(#[$settings_meta])*
        #[non_exhaustive]
        pub struct $settings {
            $($(#[$meta])* $visibility $field: $type,)*
            $($(#[doc = $help])* pub $name: $number,)*
        }

        impl Default for $settings {
            fn default() -> Self {
                Self { $($field: $value,)* $($name: $default,)* }
            }
        }

        impl $settings {
            pub(super) fn set_numbers(&mut self, asked: &$asked) {
                $(self.$name = asked.$name.unwrap_or(self.$name);)*
            }

            pub(super) fn check_numbers(&self) -> anyhow::Result<()> {
                $(m3_message::Field::named(stringify!($name)).check(self.$name, $least..=$most)?;)*
                Ok(())
            }
        }
    };
}

pub(crate) use options;

/// Short enough to type, and for any JSON reader to keep whole.
pub fn draw_seed() -> u64 {
    fastrand::u32(..).into()
}
