//! Drives `m3-convert` as a user would, in scratch folders.

mod bad_files;
#[cfg(target_os = "linux")]
mod first_run;
mod foreign;
mod fp8;
mod hot_step;
mod hub;
#[cfg(unix)]
mod inventory;
mod layouts;
mod lora;
mod lora_kinds;
mod minimaxmusic;
mod mock_hub;
mod mutation;
mod package;
mod published;
mod publishing;
mod rebuild;
mod specs;
mod support;
mod toys;
mod variants;
mod verify;
