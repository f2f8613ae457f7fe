//! A chain's section: where its blocks come from, and its index.

use super::{
    Mistake, checked,
    file::{self, OneOrMore, Shorthand, Text},
    parse_listen, refuse,
    tables::check_addresses,
};
use counterfoil::{
    IpNet,
    evm::{Endpoint, EvmChain, LogCatalog, Portal, PortalOptions, Rpc, RpcOptions},
    index::{Index, Tuning, feed::Upstream},
    stacks::{Secondlayer, StacksCatalog},
};
use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    time::Duration,
};
use toml::Spanned;

pub struct ChainConfig {
    pub family: Family,
    /// `None` for an index that only `import` fills.
    pub origin: Option<Origin>,
    /// The origin's node, if it has one.
    pub node: Option<Rpc>,
    pub index: Option<Index>,
    /// As the config gives it.
    pub start_height: Option<u64>,
    pub finality_depth: Option<u64>,
    pub stall_after: Option<Duration>,
}

pub enum Family {
    /// With the logs that its index holds.
    Evm(LogCatalog),
    Stacks,
}

/// Where a chain's blocks come from.
pub enum Origin {
    /// A node, a Portal, or both.
    Evm(Box<dyn EvmChain>),
    Upstream(Upstream),
    Secondlayer(Secondlayer),
    /// Where a node pushes, and who else than this machine may.
    Observer(SocketAddr, Vec<IpNet>),
}

impl ChainConfig {
    /// The chain's first height. Unless the config gives one, an index that exists keeps its own. `None` for a
    /// Stacks chain that begins wherever its source does.
    pub fn first_height(&self) -> Option<u64> {
        // An index that cannot be read says so when it is opened.
        let of_index = || Some(self.index.as_ref()?.stored().ok()??.question.start_height);
        self.start_height.or_else(of_index).or(matches!(self.family, Family::Evm(_)).then_some(0))
    }

    pub(super) fn check(name: &Text, mut file: file::Chain, directory: &Path) -> Result<Self, Mistake> {
        let (folder, addresses, segment_kib) =
            match file.index.take().map(|index| (index.span(), index.into_inner())) {
                None => (None, None, None),
                Some((span, Shorthand::Text(path))) => (Some(Spanned::new(span, path)), None, None),
                Some((_, Shorthand::Full(file::Index { path, addresses, segment_kib }))) => {
                    (Some(path), addresses, positive(segment_kib)?)
                }
            };
        let family = match (file.kind.get_ref().trim().to_lowercase().as_str(), addresses) {
            ("evm", addresses) => Family::Evm(LogCatalog::new(check_addresses(addresses)?)),
            ("stacks", None) => Family::Stacks,
            ("stacks", Some(addresses)) => {
                return refuse(&addresses, "a Stacks index holds every contract. Remove `addresses`");
            }
            _ => return refuse(&file.kind, "the kind must be \"evm\" or \"stacks\""),
        };
        let mut tuning = Tuning::default();
        tuning.segment_bytes =
            segment_kib.map_or(tuning.segment_bytes, |kib| kib.min(256 << 10) as usize * 1024);
        let index = folder.map(|path| match (directory.join(path.get_ref().trim()), &family) {
            _ if path.get_ref().trim().is_empty() => refuse(&path, "this needs a folder's name"),
            (folder, Family::Evm(catalog)) => {
                Ok(Index::with_tuning(name.get_ref(), folder, catalog.clone(), tuning))
            }
            (folder, Family::Stacks) => Ok(Index::with_tuning(name.get_ref(), folder, StacksCatalog, tuning)),
        });
        let mut chain = Self {
            family,
            origin: None,
            node: None,
            index: index.transpose()?,
            start_height: file.start_height.as_ref().map(|height| height.get_ref().0),
            finality_depth: file.finality_depth.as_ref().map(|depth| depth.get_ref().0),
            stall_after: positive(file.stall_after_s.take())?.map(Duration::from_secs),
        };
        chain.origin = chain.check_origin(name, file)?;
        Ok(chain)
    }

    fn check_origin(&mut self, name: &Text, file: file::Chain) -> Result<Option<Origin>, Mistake> {
        let (is_evm, defaults) = (matches!(self.family, Family::Evm(_)), RpcOptions::default());
        let choices = if is_evm {
            "`rpc`, `portal` or both, or else `upstream`"
        } else {
            "`observer`, `secondlayer` or `upstream`"
        };
        // Each source that is given, with whether it suits the kind and whether finality is ours to decide.
        let given = [
            (file.rpc.as_ref().map(Spanned::span), is_evm, true),
            (file.portal.as_ref().filter(|_| file.rpc.is_none()).map(Spanned::span), is_evm, false),
            (file.upstream.as_ref().map(Spanned::span), true, false),
            (file.secondlayer.as_ref().map(Spanned::span), !is_evm, false),
            (file.observer.as_ref().map(Spanned::span), !is_evm, true),
        ];
        for (place, (span, suits, decides_finality)) in
            given.into_iter().filter_map(|(span, suits, ours)| Some((span?, suits, ours))).enumerate()
        {
            if place > 0 || !suits {
                return Err(Mistake::at(span, format!("a chain of this kind has one source: {choices}")));
            }
            if let Some(depth) = file.finality_depth.as_ref().filter(|_| !decides_finality) {
                return refuse(depth, "finality is this source's to decide. Remove this line");
            }
        }
        let poll_interval =
            positive(file.poll_interval_ms)?.map_or(defaults.poll_interval, Duration::from_millis);
        let node = |given: Spanned<file::Endpoints>| {
            let (span, options) =
                (given.span(), RpcOptions { finality_depth: self.finality_depth, poll_interval, ..defaults });
            let endpoints =
                given.into_inner().0.into_iter().map(check_endpoint).collect::<Result<Vec<_>, _>>()?;
            Rpc::with_endpoints(&endpoints, options).map_err(|error| Mistake::at(span, error))
        };
        let portal = |given: &Shorthand<file::Keyed>| {
            let (url, key) = url_and_key(given);
            Portal::with_options(url, PortalOptions { key, poll_interval, ..PortalOptions::default() })
        };
        let (node, portal) =
            (file.rpc.map(node).transpose()?, file.portal.map(|given| checked(&given, portal)).transpose()?);
        self.node.clone_from(&node);
        Ok(Some(if let Some(portal) = portal {
            Origin::Evm(match node {
                Some(node) => Box::new(portal.with_node(node)),
                None => Box::new(portal),
            })
        } else if let Some(node) = node {
            Origin::Evm(Box::new(node))
        } else if let Some(url) = &file.upstream {
            Origin::Upstream(checked(url, |url| Upstream::new(url))?)
        } else if let Some(given) = &file.secondlayer {
            let (url, key) = url_and_key(given.get_ref());
            Origin::Secondlayer(checked(given, |_| Secondlayer::new(url, key, poll_interval))?)
        } else if let Some(given) = file.observer {
            if self.index.is_none() {
                return refuse(
                    &given,
                    "pushed blocks need somewhere to stay. Add index = \"DIR\" to this chain",
                );
            }
            check_observer(given)?
        } else if self.index.is_some() {
            return Ok(None);
        } else {
            return refuse(name, format!("this chain has no source. Add {choices}"));
        }))
    }
}

fn check_endpoint(given: Shorthand<file::Endpoint>) -> Result<Endpoint, Mistake> {
    Ok(match given {
        Shorthand::Text(url) => url.as_str().into(),
        Shorthand::Full(file::Endpoint { url, max_rps, headers }) => {
            Endpoint { url, max_rps: positive(max_rps)?.map(|rate| rate as u32), headers }
        }
    })
}

fn url_and_key(given: &Shorthand<file::Keyed>) -> (&str, Option<String>) {
    match given {
        Shorthand::Text(url) => (url, None),
        Shorthand::Full(file::Keyed { url, key }) => (url, key.as_ref().map(|key| key.trim().to_owned())),
    }
}

fn check_observer(given: Spanned<Shorthand<file::Observer>>) -> Result<Origin, Mistake> {
    let (listen, allow) = match (given.span(), given.into_inner()) {
        (span, Shorthand::Text(listen)) => (Spanned::new(span, listen), Vec::new()),
        (_, Shorthand::Full(file::Observer { listen, allow })) => {
            (listen, allow.map(OneOrMore::each).unwrap_or_default())
        }
    };
    let network = |text: &String| {
        let parsed = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        parsed
            .map_err(|_| format!("`{text}` is not an address or a network, such as 10.0.0.7 or 10.0.0.0/24"))
    };
    let allowed: Vec<_> = allow.iter().map(|text| checked(text, network)).collect::<Result<_, _>>()?;
    let guard = allowed
        .is_empty()
        .then_some("Say who may push, with observer = { listen = \"…\", allow = [\"10.0.0.7\"] }");
    Ok(Origin::Observer(checked(&listen, |text| parse_listen(text, guard))?, allowed))
}

fn positive(number: Option<Spanned<file::Number>>) -> Result<Option<u64>, Mistake> {
    let check = |number: &file::Number| {
        Some(number.0)
            .filter(|number| (1..=1 << 30).contains(number))
            .ok_or("this must be from 1 to 1,073,741,824")
    };
    number.map(|number| checked(&number, check)).transpose()
}
