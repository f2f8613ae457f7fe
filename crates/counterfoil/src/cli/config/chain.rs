//! A chain's section: where its blocks come from, and its index.

use super::{
    Mistake, Way, checked,
    file::{self, OneOrMore, Shorthand, Text},
    parse_listen, refuse,
    tables::check_addresses,
};
use counterfoil::{
    IpNet, Start,
    evm::{Endpoint, EvmChain, LogCatalog, Portal, PortalOptions, Rpc, RpcOptions},
    index::{Archive, Index, Tuning, feed::Upstream},
    stacks::{Secondlayer, StacksCatalog},
};
use counterfoil_net::Vitals;
use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    sync::Arc,
    time::Duration,
};
use toml::Spanned;

const DEFAULT_CACHE_MIB: u64 = 8 << 10;

pub struct ChainConfig {
    pub family: Family,
    /// `None` for an index that only `import` fills.
    pub origin: Option<Origin>,
    /// The origin's node, if it has one.
    pub node: Option<Rpc>,
    pub index: Option<Index>,
    /// As the config gives it.
    start: Option<Start>,
    /// Those of the origin's servers.
    pub vitals: Vec<Vitals>,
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
    Evm(Arc<dyn EvmChain>),
    Upstream(Upstream),
    Secondlayer(Secondlayer),
    /// Where a node pushes, and who else than this machine may.
    Observer(SocketAddr, Vec<IpNet>),
}

impl ChainConfig {
    /// The chain's first height, if the config gives it as a number.
    pub fn given_height(&self) -> Option<u64> {
        self.start?.known(None, &Default::default())
    }

    /// The same, or else the one that its index already has.
    pub fn first_height(&self) -> Option<u64> {
        // An index that cannot be read says so when it is opened.
        self.given_height().or_else(|| Some(self.index.as_ref()?.stored().ok()??.question.start_height))
    }

    /// Where the chain begins. Unless the config says, an index keeps its own start, and a new one takes its source's.
    pub fn start(&self) -> Start {
        let is_plain_evm = matches!(self.family, Family::Evm(_)) && self.index.is_none();
        self.start.unwrap_or(if is_plain_evm { Start::Height(0) } else { Start::First })
    }

    /// The way to the chain's origin, if that is something that can be asked.
    pub fn origin_way(&self) -> Option<Way> {
        match (self.origin.as_ref()?, &self.family) {
            (Origin::Upstream(upstream), family) => Some(family.through(upstream.clone())),
            (Origin::Evm(chain), Family::Evm(catalog)) => Some(Way::Evm(chain.clone(), catalog.clone())),
            (Origin::Secondlayer(api), _) => Some(Way::Stacks(Arc::new(api.clone()))),
            _ => None,
        }
    }

    /// The same for the chain's index, which must hear of every block.
    pub fn filling_way(&self) -> Option<Way> {
        match &self.origin {
            Some(Origin::Upstream(upstream)) => Some(self.family.through(upstream.clone().every_block())),
            _ => self.origin_way(),
        }
    }

    /// The way that its pipelines read.
    pub fn way(&self) -> Way {
        let of_index = self.index.clone().map(|index| self.family.through(index));
        of_index.or_else(|| self.origin_way()).expect("a chain with no index has an origin to ask")
    }

    pub(super) fn check(name: &Text, mut file: file::Chain, directory: &Path) -> Result<Self, Mistake> {
        let index = file.index.take().map(|given| match (given.span(), given.into_inner()) {
            (_, Shorthand::Full(index)) => index,
            (span, Shorthand::Text(path)) => file::Index {
                path: Spanned::new(span, path),
                addresses: None,
                segment_kib: None,
                archive: None,
                cache_mib: None,
            },
        });
        let family = match (
            file.kind.get_ref().trim().to_lowercase().as_str(),
            index.as_ref().and_then(|index| index.addresses.as_ref()),
        ) {
            ("evm", addresses) => Family::Evm(LogCatalog::new(check_addresses(addresses)?)),
            ("stacks", None) => Family::Stacks,
            ("stacks", Some(addresses)) => {
                return refuse(addresses, "a Stacks index holds every contract. Remove `addresses`");
            }
            _ => return refuse(&file.kind, "the kind must be \"evm\" or \"stacks\""),
        };
        let index = index
            .map(|index| check_index(name.get_ref(), index, &family, file.upstream.is_some(), directory));
        let mut chain = Self {
            index: index.transpose()?,
            family,
            origin: None,
            node: None,
            start: file.start_height.as_ref().map(|start| start.get_ref().0),
            vitals: Vec::new(),
            finality_depth: file.finality_depth.as_ref().map(|depth| depth.get_ref().0),
            stall_after: positive(file.stall_after_s.take())?.map(Duration::from_secs),
        };
        if let Some(given) =
            file.start_height.as_ref().filter(|_| file.observer.is_some() && chain.given_height().is_none())
        {
            return refuse(
                given,
                "a node's pushes begin wherever the node is. Give a height here, or a pipeline this start",
            );
        }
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
        let node = |given: Spanned<file::Several<file::Endpoint>>| {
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
        self.vitals = portal.iter().map(Portal::vitals).chain(node.iter().flat_map(Rpc::vitals)).collect();
        Ok(Some(if let Some(portal) = portal {
            Origin::Evm(match node {
                Some(node) => Arc::new(portal.with_node(node)),
                None => Arc::new(portal),
            })
        } else if let Some(node) = node {
            Origin::Evm(Arc::new(node))
        } else if let Some(url) = &file.upstream {
            let urls = url.get_ref().0.iter().map(|given| match given {
                Shorthand::Text(url) => (url.as_str(), None),
                Shorthand::Full(file::Upstream { url, token }) => {
                    (url.as_str(), token.as_ref().map(|token| token.trim().to_owned()))
                }
            });
            let upstream = checked(url, |_| Upstream::any_of(&Vec::from_iter(urls)))?;
            self.vitals = upstream.vitals();
            Origin::Upstream(upstream)
        } else if let Some(given) = &file.secondlayer {
            let (url, key) = url_and_key(given.get_ref());
            let api = checked(given, |_| Secondlayer::new(url, key, poll_interval))?;
            self.vitals.push(api.vitals());
            Origin::Secondlayer(api)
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

/// An index that follows an upstream only reads its archive.
fn check_index(
    name: &str,
    file: file::Index,
    family: &Family,
    is_replica: bool,
    directory: &Path,
) -> Result<Index, Mistake> {
    if file.path.get_ref().trim().is_empty() {
        return refuse(&file.path, "this needs a folder's name");
    }
    if let Some(given) = file.cache_mib.as_ref().filter(|_| file.archive.is_none()) {
        return refuse(given, "only an index with an `archive` has a cache. Remove this");
    }
    let (folder, mut tuning) = (directory.join(file.path.get_ref().trim()), Tuning::default());
    tuning.segment_bytes =
        positive(file.segment_kib)?.map_or(tuning.segment_bytes, |kib| kib.min(256 << 10) as usize * 1024);
    let cache_bytes = positive(file.cache_mib)?.unwrap_or(DEFAULT_CACHE_MIB) << 20;
    let variable = |name: &str| file::variable(name, &directory.join(".env")).ok();
    let archive = file
        .archive
        .map(|url| checked(&url, |url| Archive::new(url, cache_bytes, is_replica, variable)))
        .transpose()?;
    Ok(match family {
        Family::Evm(catalog) => Index::with_options(name, folder, catalog.clone(), tuning, archive),
        Family::Stacks => Index::with_options(name, folder, StacksCatalog, tuning, archive),
    })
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
            (listen, allow.as_ref().map(OneOrMore::each).unwrap_or_default())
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
