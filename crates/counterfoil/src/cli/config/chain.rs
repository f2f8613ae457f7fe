//! A chain's section: where its blocks come from, and its index.

use super::{Mistake, check_addresses, checked, file, file::Text, refuse};
use counterfoil::{
    evm::{LogCatalog, Rpc, RpcOptions},
    index::{Index, Tuning, feed::Upstream},
};
use std::{path::Path, time::Duration};
use toml::Spanned;

pub struct ChainConfig {
    /// `None` for an index that only `import` fills.
    pub origin: Option<Origin>,
    pub index: Option<Index>,
    /// What the index holds.
    pub catalog: LogCatalog,
    /// As the config gives it.
    pub start_height: Option<u64>,
    pub finality_depth: Option<u64>,
    pub stall_after: Option<Duration>,
}

/// Where a chain's blocks come from.
pub enum Origin {
    Rpc(Rpc),
    Upstream(Upstream),
}

impl ChainConfig {
    /// The chain's first height. Unless the config gives one, an index that exists keeps its own.
    pub fn first_height(&self) -> u64 {
        // An index that cannot be read says so when it is opened.
        let of_index = || Some(self.index.as_ref()?.stored().ok()??.question.start_height);
        self.start_height.or_else(of_index).unwrap_or(0)
    }

    pub(super) fn check(name: &Text, file: file::Chain, directory: &Path) -> Result<Self, Mistake> {
        if !file.kind.get_ref().trim().eq_ignore_ascii_case("evm") {
            return refuse(&file.kind, "the kind must be \"evm\"");
        }
        let defaults = RpcOptions::default();
        let finality_depth = file.finality_depth.as_ref().map(|depth| depth.get_ref().0);
        let poll_interval =
            positive(file.poll_interval_ms)?.map_or(defaults.poll_interval, Duration::from_millis);
        let origin = match (&file.rpc, &file.upstream, &file.finality_depth) {
            (Some(_), Some(url), _) => {
                return refuse(url, "a chain has one source. Remove `rpc` or `upstream`");
            }
            (_, Some(_), Some(depth)) => {
                return refuse(depth, "finality is the upstream's to decide. Set this in its config");
            }
            (Some(url), ..) => Some(Origin::Rpc(checked(url, |url| {
                Rpc::with_options(url, RpcOptions { finality_depth, poll_interval, ..defaults })
            })?)),
            (_, Some(url), _) => Some(Origin::Upstream(checked(url, |url| Upstream::new(url))?)),
            _ if file.index.is_some() => None,
            _ => return refuse(name, "this chain has no source. Add rpc = \"https://…\", or upstream"),
        };
        let (folder, addresses, segment_kib) =
            match file.index.map(|index| (index.span(), index.into_inner())) {
                None => (None, None, None),
                Some((span, file::Shorthand::Text(path))) => (Some(Spanned::new(span, path)), None, None),
                Some((_, file::Shorthand::Full(file::Index { path, addresses, segment_kib }))) => {
                    (Some(path), addresses, positive(segment_kib)?)
                }
            };
        let folder = folder.map(|path| {
            checked(&path, |path| {
                Some(path.trim())
                    .filter(|path| !path.is_empty())
                    .map(|path| directory.join(path))
                    .ok_or("this needs a folder's name")
            })
        });
        let mut tuning = Tuning::default();
        tuning.segment_bytes =
            segment_kib.map_or(tuning.segment_bytes, |kib| kib.min(256 << 10) as usize * 1024);
        let catalog = LogCatalog::new(check_addresses(addresses)?);
        Ok(Self {
            origin,
            index: folder
                .transpose()?
                .map(|folder| Index::with_tuning(name.get_ref(), folder, catalog.clone(), tuning)),
            catalog,
            start_height: file.start_height.map(|height| height.get_ref().0),
            finality_depth,
            stall_after: positive(file.stall_after_s)?.map(Duration::from_secs),
        })
    }
}

fn positive(number: Option<Spanned<file::Number>>) -> Result<Option<u64>, Mistake> {
    let check = |number: &file::Number| {
        Some(number.0)
            .filter(|number| (1..=1 << 30).contains(number))
            .ok_or("this must be from 1 to 1,073,741,824")
    };
    number.map(|number| checked(&number, check)).transpose()
}
