//! The config, checked. Every mistake is found here, before anything is stored.

mod chain;
mod derived;
mod file;
mod forms;
mod mistake;
mod pipeline;
mod tables;
mod way;

pub use chain::{ChainConfig, Family, Origin};
pub use file::{read, variable};
pub use forms::{parse_height, parse_start};
pub use mistake::Mistake;
pub use pipeline::PipelineConfig;
pub use tables::TableSet;
pub use way::Way;

use crate::OneTable;
use counterfoil::{Error, Failure, evm::Signature, index::Index, table::check_name};
use counterfoil_net::Url;
use file::{Addresses, File, Number, OneOrMore, When};
use heck::ToSnakeCase;
use std::{collections::BTreeMap, net::SocketAddr, path::Path};
use toml::Spanned;

pub const DEFAULT_PATH: &str = "counterfoil.toml";

pub struct Config {
    pub listen: Option<SocketAddr>,
    pub token: Option<String>,
    pub cors: Vec<String>,
    pub chains: BTreeMap<String, ChainConfig>,
    pub pipelines: Vec<PipelineConfig>,
    /// What `rewind` and `reset` need after a name, to find this config's pipelines.
    pub locator: String,
}

/// Checks a value, and pins any complaint to its place in the file.
fn checked<V, T, E: ToString>(
    value: &Spanned<V>,
    check: impl FnOnce(&V) -> Result<T, E>,
) -> Result<T, Mistake> {
    check(value.get_ref()).map_err(|error| Mistake::at(value.span(), error))
}

fn refuse<V, T>(value: &Spanned<V>, message: impl ToString) -> Result<T, Mistake> {
    Err(Mistake::at(value.span(), message))
}

fn listed<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Some(names.map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", "))
        .filter(|list| !list.is_empty())
        .unwrap_or("none".into())
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Mistake> {
        let text = file::read(path).map_err(|error| {
            let cure = match error.kind() {
                std::io::ErrorKind::NotFound => {
                    "Name a config with --config, or write one with `counterfoil init`. Only `run --rpc`, and `rewind` \
                     and `reset` with --sink, work without one"
                }
                _ => "It must be a TOML file, saved as UTF-8",
            };
            Mistake::new(format!("cannot read {}: {error}. {cure}", path.display()))
        })?;
        let directory = path.parent().unwrap_or(Path::new(""));
        let config = Self::parse(&text, directory);
        let locator = if path == Path::new(DEFAULT_PATH) {
            String::new()
        } else {
            format!(" --config {}", path.display())
        };
        config.map(|config| Self { locator, ..config }).map_err(|mistake| mistake.locate(path, &text))
    }

    /// The config whose paths are relative to `directory`.
    pub fn parse(text: &str, directory: &Path) -> Result<Self, Mistake> {
        Self::check(File::parse(text, directory)?, directory)
    }

    /// The config that the flags of the one-line form stand for.
    pub fn for_one_table(flags: OneTable) -> Result<Self, Mistake> {
        fn given<T>(value: T) -> Spanned<T> {
            Spanned::new(0..0, value)
        }
        let event = flags.event.unwrap_or_default();
        let name = given(event.parse::<Signature>().map_err(Mistake::new)?.name().to_snake_case());
        let addresses = flags.address.into_iter().map(given).collect::<Vec<_>>();
        let address = (!addresses.is_empty()).then(|| given(Addresses::Listed(OneOrMore::More(addresses))));
        let kind = given("evm".to_owned());
        let chain = file::Chain {
            kind: kind.clone(),
            rpc: flags.rpc.map(|url| given(file::Several(vec![file::Shorthand::Text(url)]))),
            start_height: None,
            portal: None,
            upstream: None,
            secondlayer: None,
            observer: None,
            index: None,
            finality_depth: None,
            poll_interval_ms: None,
            stall_after_s: None,
        };
        let pipeline = file::Pipeline {
            chain: kind.clone(),
            sink: flags.sink.map(given),
            schema: None,
            start_height: flags.from.map(When).map(given),
            end_height: flags.to.map(Number).map(given),
            finalized_only: None,
            sums: BTreeMap::new(),
            latest: BTreeMap::new(),
            notify: Vec::new(),
            tables: [(
                name.clone(),
                file::Table { address, event: Some(given(event)), ..Default::default() },
            )]
            .into(),
        };
        let file = File {
            listen: flags.listen.map(given),
            token: None,
            cors: None,
            chains: [(kind, chain)].into(),
            pipelines: [(name, pipeline)].into(),
        };
        let config = Self::check(file, Path::new(""))?;
        Ok(Self { locator: format!(" --sink {}", config.pipelines[0].sink), ..config })
    }

    pub fn pipeline(&self, name: &str) -> Result<&PipelineConfig, Mistake> {
        self.pipelines.iter().find(|pipeline| pipeline.name == name).ok_or_else(|| {
            let known = listed(self.pipelines.iter().map(|pipeline| &pipeline.name));
            Mistake::new(format!(
                "the config has no pipeline `{name}`; it has {known}. For one that is not in it, add --sink"
            ))
        })
    }

    /// The chain called `name`, and its index.
    pub fn index(&self, name: &str) -> Result<(&ChainConfig, &Index), Mistake> {
        let chain = self.chains.get(name).ok_or_else(|| {
            Mistake::new(format!("the config has no chain `{name}`; it has {}", listed(self.chains.keys())))
        })?;
        Ok((
            chain,
            chain.index.as_ref().ok_or_else(|| {
                Mistake::new(format!("the chain `{name}` has no index. Add index = \"DIR\" to it"))
            })?,
        ))
    }

    pub fn index_locator(&self, name: &str) -> String {
        format!("{}{}", if self.pipeline(name).is_ok() { " --index" } else { "" }, self.locator)
    }

    pub fn index_failure(&self, name: &str, error: Error) -> Failure {
        Failure { locator: self.index_locator(name), ..self.failure(name, error) }
    }

    pub fn failure(&self, name: &str, error: Error) -> Failure {
        Failure { pipeline: name.to_owned(), locator: self.locator.clone(), error }
    }

    fn check(file: File, directory: &Path) -> Result<Self, Mistake> {
        let listen = file
            .listen
            .map(|listen| {
                checked(&listen, |text| {
                    parse_listen(text, file.token.is_none().then_some("Set a `token` too"))
                })
            })
            .transpose()?;
        let is_sendable = |token: &String| {
            !token.trim().is_empty() && token.trim().bytes().all(|byte| byte.is_ascii_graphic())
        };
        let token = file.token.map(|token| {
            checked(&token, |token| {
                is_sendable(token)
                    .then(|| token.trim().to_owned())
                    .ok_or("a token is letters, digits and marks, with no spaces")
            })
        });
        let mut config = Self {
            listen,
            token: token.transpose()?,
            cors: file
                .cors
                .iter()
                .flat_map(OneOrMore::each)
                .map(|text| checked(&text, |text| parse_origin(text)))
                .collect::<Result<_, _>>()?,
            chains: BTreeMap::new(),
            pipelines: Vec::new(),
            locator: String::new(),
        };
        for (name, chain) in file.chains {
            checked(&name, |name| check_name(name))?;
            let chain = ChainConfig::check(&name, chain, directory)?;
            let mut folders = config.chains.values().filter_map(|other| Some(other.index.as_ref()?.folder()));
            if chain.index.as_ref().is_some_and(|index| folders.any(|folder| folder == index.folder())) {
                return refuse(&name, "another chain has its index in the same folder. Give each its own");
            }
            config.chains.insert(name.into_inner(), chain);
        }
        for (name, pipeline) in file.pipelines {
            checked(&name, |name| check_name(name))?;
            let pipeline = PipelineConfig::check(&name, &pipeline, &config, directory)?;
            config.pipelines.push(pipeline);
        }
        if config.pipelines.is_empty() && config.chains.values().all(|chain| chain.index.is_none()) {
            return Err(Mistake::new(
                "the config has nothing to run. Add a [pipelines.NAME] with a table, or an index",
            ));
        }
        Ok(config)
    }
}

/// An origin as a browser spells it.
fn parse_origin(text: &str) -> Result<String, String> {
    let url = Url::parse(text.trim())
        .ok()
        .filter(|url| url.path() == "/" && url.origin().is_tuple() && !text.contains('*'));
    let origin =
        url.map(|url| url.origin().ascii_serialization()).or((text.trim() == "*").then(|| "*".into()));
    origin.ok_or_else(|| {
        "an origin is a scheme and a host with no path, such as https://app.example, or `*` for any".into()
    })
}

/// `missing_guard` says what it would take to listen beyond this machine, unless that is in place.
fn parse_listen(text: &str, missing_guard: Option<&str>) -> Result<SocketAddr, String> {
    let address = text.trim().replacen("localhost:", "127.0.0.1:", 1).parse::<SocketAddr>();
    match (
        address.map_err(|_| format!("`{text}` is not an address and a port, such as 127.0.0.1:3800"))?,
        missing_guard,
    ) {
        (address, Some(cure)) if !address.ip().is_loopback() => {
            Err(format!("other machines could reach this address. {cure}, or listen on 127.0.0.1"))
        }
        (address, _) => Ok(address),
    }
}
