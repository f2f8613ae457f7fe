//! TLS for the sinks that connect.

use counterfoil_core::{Error, Result};
use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
};
use rustls_platform_verifier::BuilderVerifierExt;
use std::sync::Arc;

/// Which servers to believe.
pub(crate) enum Trust {
    /// Any, as PostgreSQL's `sslmode=require` does. It keeps out listeners, not impostors.
    Anyone,
    /// Those that the system's authorities vouch for.
    System,
    /// Those that the authorities in this PEM file vouch for.
    File(String),
}

pub(crate) fn client_config(trust: &Trust) -> Result<ClientConfig> {
    let failed = |error: &dyn std::fmt::Display| Error::Refused(format!("cannot set up TLS: {error}"));
    #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes to the build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let algorithms = provider.signature_verification_algorithms;
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(|error| failed(&error))?;
    let builder = match trust {
        Trust::Anyone => {
            builder.dangerous().with_custom_certificate_verifier(Arc::new(Unverified(algorithms)))
        }
        Trust::System => builder.with_platform_verifier().map_err(|error| failed(&error))?,
        Trust::File(path) => {
            let unreadable = |error| failed(&format!("sslrootcert {path}: {error}"));
            let certificates: Result<Vec<_>, _> =
                CertificateDer::pem_file_iter(path).map_err(unreadable)?.collect();
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(certificates.map_err(unreadable)?);
            builder.with_root_certificates(roots)
        }
    };
    Ok(builder.with_no_client_auth())
}

/// Whether a connection failed because the server is not who it should be, which waiting will not mend.
pub(crate) fn is_untrusted(causes: &str) -> bool {
    causes.contains("invalid peer certificate")
}

#[derive(Debug)]
struct Unverified(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Unverified {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
